"""The interfaces of other libraries, translated onto Tropism."""
