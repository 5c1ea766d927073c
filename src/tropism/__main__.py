from tropism.cli import main

main()
