"""The part of the runtime library that only resizable executables carry."""
