# The image that you built from the Containerfile. The default tag is the chart's appVersion.
image:
  repository: nvlctl
  tag: ""
  # Such as [{name: registry-login}].
  pullSecrets: []

# The name of the ConfigMap that has the authority's ca.crt, and of the Secret that has its ca.key.
authority: nvlctl-authority

controller:
  # With false, the chart installs only the account and its role, for a controller under systemd.
  enabled: true
  # Any keys of the controller's config, which docs/configuration.md lists.
  config:
    mode: observe
    # Ports from 30000 are those of NodePort services.
    master_port_count: 500
    kubernetes: {}
  # Further names for its certificate, by which people and agents outside the cluster reach it.
  hosts: []
  serviceType: ClusterIP
  # A Secret whose files appear beside the config, such as a webhook's.
  secret: ""
  # It holds the store, a history of up to 1 GiB, and during a restore the backup's history too.
  storage:
    size: 5Gi
    className: ""
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  # On a GPU node it would occupy that node, and could not recover from that node's loss.
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions: [{key: nvidia.com/gpu.present, operator: DoesNotExist}]
  tolerations: []

agent:
  # With false, run the agents under systemd on the hosts.
  enabled: true
  # The controller's host name, if it is not the chart's own.
  controller: ""
  # Any keys of the agent's config, but for node, controller and tls.
  config:
    gpus: {expected: 4}
    # IMEX belongs to the DRA driver, so the host runs no daemon.
    imex: {status_command: []}
  # The host's folder for the agent's state. Pods mount pods/shared from it.
  stateDir: /var/lib/nvl-agent
  # The runtime that gives the container NVML. Empty for the node's default.
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
  resources:
    requests: {cpu: 50m, memory: 128Mi}
