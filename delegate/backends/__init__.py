"""One module for each API: list devices, allocate, copy, compile, launch and wait."""
