name: prod
network: {podCIDR: 10.64.0.0/12, serviceCIDR: 10.96.0.0/20, domain: prod.internal}
api: {address: 192.0.2.10, names: [k8s.example.com, 198.51.100.7]}
certificates: {lifetime: 1h30m}
etcd: {quota: 2Gi}
snapshots: {interval: 30m, keep: 5}
updates: {keys: ["ed25519:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"]}
builtins: {dns: false, kubeProxy: false, loadBalancer: true, metrics: false, networkPolicy: false, podNetwork: false, volumes: false}
loadBalancer: {pools: [192.0.2.128/28, 192.0.2.200-192.0.2.209]}
registries:
  - host: images.example.com
    mirrors: ["https://mirror.example.com"]
    username: puller
    password: correct horse
    ca: |
      -----BEGIN CERTIFICATE-----
      MIIBezCCASGgAwIBAgIUBqbMllDuhVSqaKguAf8EJ6QivSEwCgYIKoZIzj0EAwIw
      EjEQMA4GA1UEAwwHZXhhbXBsZTAgFw0yNjEyMjkxNjU4MzZaGA8yMTI2MTIwNTE2
      NTgzNlowEjEQMA4GA1UEAwwHZXhhbXBsZTBZMBMGByqGSM49AgEGCCqGSM49AwEH
      A0IABBckfBervF8Yb2ukUiPB6IOMclddIti1Spe2Dt9yfovV8tlcJ8YMPURF2Z9p
      6rGl558lI9G0ZdVo5EMeC1beJv+jUzBRMB0GA1UdDgQWBBSfvAi1FUSQV0h521cW
      T9Fuo0qgbTAfBgNVHSMEGDAWgBSfvAi1FUSQV0h521cWT9Fuo0qgbTAPBgNVHRMB
      Af8EBTADAQH/MAoGCCqGSM49BAMCA0gAMEUCIFTsjogX/XrQVuRdEzNaD8lXPxaq
      ngJpF/3IjAIL8/0cAiEAsCwKi6bhoIYgs12KDtLVr+ccs2jj/JHHj2lqSXyY7mM=
      -----END CERTIFICATE-----
proxy: {url: "http://proxy.example.com:3128", username: squid, password: battery staple, except: [example.com, 192.0.2.0/24]}
extraArgs:
  apiserver: [--v=1]
  controllerManager: [--v=2]
  scheduler: [--v=3]
  kubelet: [--max-pods=123]
  kubeProxy: [--v=4]
