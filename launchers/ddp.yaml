# DDP: one process for each GPU. Pass --num_processes for more than two.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
