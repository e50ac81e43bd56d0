#!/usr/bin/env bash
# Tells Spark which NVIDIA GPUs this machine or container has: {"name": "gpu", "addresses": ["0", "1"]}
set -euo pipefail

if ! indices=$(nvidia-smi --query-gpu=index --format=csv,noheader); then
  echo "nvidia-smi failed on $HOSTNAME: is the NVIDIA driver installed? $indices" >&2
  exit 1
fi

# Where only some are visible, a task counts its address among those. CUDA sees none under an empty list,
# and reads a list only up to its first entry that is no GPU, such as -1.
if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
  IFS=', ' read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
  present=" ${indices//$'\n'/ } " indices=''
  for position in "${!visible[@]}"; do
    [[ ${visible[position]} =~ ^(GPU|MIG)- || $present == *" ${visible[position]} "* ]] || break
    indices+=" $position"
  done
fi

addresses=''
for index in $indices; do
  addresses+="${addresses:+, }\"$index\""
done
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
