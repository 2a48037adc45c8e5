# accelerate launch --config_file launch/one_node.yaml --num_processes GPUS "$(which preftune)" ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # for parallel=fsdp too: preftune shards the model itself
num_machines: 1
num_processes: 8  # one for each GPU
mixed_precision: 'no'  # train.precision decides
use_cpu: false
