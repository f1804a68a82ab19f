"""A compiled partition, as versioned data with no pointers."""
