"""Reads the user's data, as it is kept, into batches for one model.

`files`, `tables` and `json_records` read records, and `examples` picks their content. `sampling`
draws from those. `text` and `media` make the batches, `stand_ins` makes up data if there is none,
and `inputs` puts it all together.
"""
