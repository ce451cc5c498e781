name: prod
network:
  podCIDR: 10.64.0.0/12
  serviceCIDR: 10.96.0.0/20
  domain: prod.internal
api:
  address: 192.0.2.10
  names:
    - k8s.example.com
    - 198.51.100.7
certificates:
  lifetime: 1h30m
etcd:
  quota: 2Gi
