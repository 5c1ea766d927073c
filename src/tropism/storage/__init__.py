"""Files and folders. Nothing here unpickles, imports or runs anything that a file names."""
