"""Every decision about float16 storage.

`policy` chooses the tensors and weights, less those that `sensitivity` finds to need their digits.
`range_check` tells at run time whether the choice did harm. The runtime then answers in float32.
"""
