#!/bin/sh
# A sample remediation_command. It reboots the node, or stops whatever holds its GPUs and resets
# them. The agent runs it only on a node that has no job, and closes NVML first.
set -eu

case "${NVL_REMEDY:-}" in
  reboot) exec systemctl reboot ;;
  reset) ;;
  *) echo "$0: set NVL_REMEDY to reset or reboot" >&2; exit 2 ;;
esac

# In the order in which to stop them. Add any other service of yours that opens a GPU.
services="dcgm-exporter nvidia-dcgm-exporter nvidia-dcgm nvidia-imex nvidia-persistenced"
stopped=""

start_again() {
  status=$?
  for service in $stopped; do
    systemctl start "$service" || status=1
  done
  exit "$status"
}
trap start_again EXIT
# The agent sends SIGTERM at the deadline.
trap 'exit 1' TERM INT

for service in $services; do
  if systemctl is-active --quiet "$service"; then
    stopped="$service $stopped"
    systemctl stop "$service"
  fi
done

# What is left is no service of ours, such as someone's `nvidia-smi -l`. fuser is in psmisc, and
# fails if it finds nothing.
if fuser --kill --verbose /dev/nvidia[0-9]*; then
  sleep 2
fi

# All of them: GPUs that share NVLinks or a board may not be reset one by one.
nvidia-smi --gpu-reset
