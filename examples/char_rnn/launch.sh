#!/usr/bin/env bash
# Split the text, and train on it with one ps and two workers on this machine. Ctrl-C ends them all.
# Arguments go to train.py. PYTHON, DATA_DIR, WORKERS, SERVERS and PORT override what is set below.
set -euo pipefail
here=$(dirname -- "${BASH_SOURCE[0]}")
python=${PYTHON:-$(command -v python || command -v python3)}
workers=${WORKERS:-2}
servers=${SERVERS:-1}
port=${PORT:-8000}

"$python" "$here/data_splitter.py" --data_dir "${DATA_DIR:-data/tinyshakespeare}" --num_parts "$workers" --out_dir sharded_data

nodes=()
# However this script ends, no node outlives it. A ps that is told to stop writes a checkpoint first.
stop() {
  trap '' INT TERM HUP
  for pid in $(jobs -pr); do kill "$pid" 2>/dev/null || true; done
  wait
}
trap stop EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

# start JOB INDEX ARGUMENTS...
start() {
  "$python" "$here/train.py" --distributed --ps_hosts "$(seq -s, -f '127.0.0.1:%g' "$port" $((port + servers - 1)))" \
    --worker_hosts "$(seq -s, -f '127.0.0.1:%g' 9000 $((9000 + workers - 1)))" \
    --job_name "$1" --task_index "$2" --data_dir sharded_data --save_dir distrib-train "${@:3}" &
  nodes+=($!)
}

for ((index = 0; index < servers; index++)); do start ps "$index" "$@"; done
for ((index = 0; index < workers; index++)); do start worker "$index" "$@"; done

# The first node to fail ends the others. `wait -n` would miss one that has ended before it is called.
while ((${#nodes[@]})); do
  sleep 0.2
  for place in "${!nodes[@]}"; do
    if ! kill -0 "${nodes[place]}" 2>/dev/null; then
      wait "${nodes[place]}"
      unset 'nodes[place]'
    fi
  done
done
