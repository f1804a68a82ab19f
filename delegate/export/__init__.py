"""`delegate export`: links the compiled partitions of some models into one native library."""
