# DDP over CPU processes. Accelerate starts several only for MULTI_GPU, so this asks for that and hides the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
