# DeepSpeed ZeRO-1: one process for each GPU, or on CPUs if there is none. Pass --num_processes for more than two.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2
