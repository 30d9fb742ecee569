# QLoRA on Llama 3.1 8B with packed samples, for `axolotl train`.
base_model: meta-llama/Llama-3.1-8B
plugins:
  - axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin
adapter: qlora
load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_target_linear: true
datasets:
  - path: my_data.jsonl
    type: alpaca
sequence_len: 4096
sample_packing: true
attn_implementation: flash_attention_2
gradient_checkpointing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 0.0002
output_dir: outputs/llama3-qlora
