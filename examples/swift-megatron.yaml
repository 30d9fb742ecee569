# For ms-swift's `megatron sft`: LoRA on a mixture of experts, with each rank holding a quarter of the experts.
model: Qwen/Qwen3-30B-A3B
dataset: my-chats.jsonl
num_train_epochs: 1
tuner_type: lora
lora_rank: 16
max_length: 4096
packing: true
micro_batch_size: 1
global_batch_size: 32
expert_model_parallel_size: 4
