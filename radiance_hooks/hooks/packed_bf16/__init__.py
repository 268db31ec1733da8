"""`packed_bf16`: BF16 linears and the output head keep their weights in 12.2 bits, without loss.

`plan` packs the layers that `policy` allows, `check` compares each with its original before that is freed, and
`method` takes the place of vLLM's unquantised method. `seams` and `state_dict` see to reloading and saving.
"""

HOOK = "packed_bf16"
