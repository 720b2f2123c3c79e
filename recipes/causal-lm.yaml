# For causal language models: one calibrate(), and no training. See docs/accuracy.md.
version: 1
rules:
  - type: quantize
    targets: '\.(layers|h)\.\d+\.'
    bits: 4
    group_size: 32
    symmetric: false
    rounding: gptq
  # An error in the head goes straight into the logits, with no later layer to absorb it.
  - type: quantize
    targets: 'lm_head|embed_tokens|embed_in|embed_out|wte'
    bits: 8
