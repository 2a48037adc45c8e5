# On each node: accelerate launch --config_file launch/many_nodes.yaml \
#   --machine_rank N --main_process_ip FIRST_NODE "$(which preftune)" ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # for parallel=fsdp too: preftune shards the model itself
num_machines: 2
num_processes: 16  # one for each GPU of all nodes together
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'  # train.precision decides
use_cpu: false
