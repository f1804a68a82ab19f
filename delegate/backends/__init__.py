"""The drivers, in a folder for each API: they list devices, load executables and run them."""
