# Llama 3.1 405B on mcore_adapter: 126 layers, the embeddings and the loss make 8 to a stage.
model_name_or_path: meta-llama/Llama-3.1-405B
stage: pt
finetuning_type: full
bf16: true
cutoff_len: 8192
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
tensor_model_parallel_size: 8
sequence_parallel: true
pipeline_model_parallel_size: 16
account_for_embedding_in_pipeline_split: true
account_for_loss_in_pipeline_split: true
use_distributed_optimizer: true
bias_activation_fusion: true
apply_rope_fusion: true
