"""The algorithms that ops are computed with. They know no TFLite op."""
