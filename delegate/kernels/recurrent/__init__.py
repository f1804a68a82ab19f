"""The launches of recurrent layers, for one time step at a time."""
