# For causal language models: needs one calibrate() call and no training. See docs/accuracy.md.
# These are the defaults of `torchsparse-ext compress --calibration TEXT` for such a model. The
# targets are the names in Llama, GPT-2 and their like; the command finds those of any model.
version: 1
rules:
  # GGUF's Q4_0 holds this grid exactly.
  - type: quantize
    targets: '\.(layers|h)\.\d+\.'
    bits: 4
    group_size: 32
    grid: full_range
    rounding: refit
  # The output head keeps 8 bits: its errors go straight into the logits, with no later layer to
  # absorb them. It also needs small groups and float inputs, since GPT-2's has outlier features.
  - type: quantize
    targets: 'lm_head|embed_tokens|embed_in|embed_out|wte|wpe'
    bits: 8
    grid: full_range
    group_size: 32
  # Round the blocks' inputs, so that they multiply in integers. If that hurts a model with large
  # outlier features, exclude the layers that read them, typically down_proj.
  - type: quantize_activations
    targets: '\.(layers|h)\.\d+\.'
    symmetric: false
