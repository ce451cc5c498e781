# Values for the chart kube-prometheus-stack. These components are no pods, so it is told where they are.
# Its dashboards and alerts for them stay on, and find them under the names that it expects.
kubeControllerManager: &elsewhere
  service: {enabled: false}
  serviceMonitor: {enabled: false}
kubeScheduler: *elsewhere
kubeEtcd: *elsewhere
kubeProxy: *elsewhere
coreDns: *elsewhere

prometheus:
  prometheusSpec:
    secrets: [metropolis]
    additionalScrapeConfigs:
      - job_name: metropolis
        scheme: https
        tls_config: &viewer
          ca_file: /etc/prometheus/secrets/metropolis/authority.pem
          cert_file: /etc/prometheus/secrets/metropolis/certificate.pem
          key_file: /etc/prometheus/secrets/metropolis/key.pem
          server_name: node.metropolis.local
        # In a pod this name is its own node, which lists them all.
        http_sd_configs: [{url: "https://node.metropolis.local:7840/targets", tls_config: *viewer}]
        relabel_configs:
          - {source_labels: [job], regex: apiserver|kubelet|cadvisor, action: drop}
          - {source_labels: [job], regex: (controller-manager|scheduler|etcd), replacement: kube-$1, target_label: job}
