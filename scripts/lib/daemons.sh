# shellcheck shell=bash
# Hadoop's daemons as background processes. The caller sets STATE, their folder, and JAVA, the command that runs one.

START_SECONDS=90
STOP_SECONDS=20

have ps || die "Install ps (Debian: apt-get install procps)."

# is_running NODE. Process ids are reused, so the process must also carry the mark that `launch` gave it.
is_running() {
  local pid mark
  [[ -s $STATE/$1.pid ]] && read -r pid mark <"$STATE/$1.pid" &&
    [[ $(ps -ww -o args= -p "$pid") == *"-Dsparktrain.hdfs=$mark "* ]]
}

# launch NODE IS_READY CLASS ARGUMENTS...: fails, leaving nothing running, unless the node gets ready.
launch() {
  local node=$1 is_ready=$2 mark=$RANDOM$RANDOM pid deadline=$((SECONDS + START_SECONDS))
  : >"$STATE/$node.log"
  set -m  # a process group of its own, out of reach of a later Ctrl-C
  (
    cd "$STATE" || exit
    exec nohup "${JAVA[@]}" "-Dsparktrain.hdfs=$mark" "${@:3}"
  ) </dev/null &>"$STATE/$node.log" 9>&- &
  pid=$!
  set +m
  echo "$pid $mark" >"$STATE/$node.pid"
  until "$is_ready"; do
    if ((SECONDS > deadline)) || ! kill -0 "$pid" 2>/dev/null; then
      stop_node "$node"
      return 1
    fi
    sleep 0.1
  done
}

stop_node() {
  local pid='' signal deadline
  for signal in TERM KILL; do
    is_running "$1" || break
    read -r pid _ <"$STATE/$1.pid"
    kill -s "$signal" "$pid" 2>/dev/null || true
    deadline=$((SECONDS + STOP_SECONDS))
    while is_running "$1" && ((SECONDS < deadline)); do sleep 0.1; done
  done
  if is_running "$1"; then die "Could not stop the $1, process $pid."; fi
  # A dying JVM loses its command line a moment before it lets go of its ports.
  for _ in {1..10}; do
    if [[ -n $pid ]] && kill -0 "$pid" 2>/dev/null; then sleep 0.05; fi
  done
  rm -f "$STATE/$1.pid"
}
