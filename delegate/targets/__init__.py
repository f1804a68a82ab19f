"""What the compiler knows about a device, as plain data that needs no device to make."""
