# What each command prints with -o json, at the least. <string>, <float64> and <bool> stand for any value of the type.
version: {version: <string>, platform: linux/amd64}
context list:
  - {name: local, current: true, endpoints: [10.147.250.11]}
local list:
  - {cluster: local, name: node-1, address: 10.147.250.11, state: running, isolated: false, pid: <float64>, directory: <string>}
node list:
  - id: metropolis-3028ed2a3cd4c2c453f8ef13d4bf5dad
    name: node-1
    public_key: <string>
    state: NODE_STATE_UP
    roles: {consensus_member: {}, kubernetes_controller: {}, kubernetes_worker: {}}
    labels: {rack: a}
    pod_cidr: 10.192.0.0/24
    seat: {member_id: <string>, learner: false}
    status:
      external_address: 10.147.250.11
      version: <string>
      boot_id: <string>
      running: {consensus_member: {}, kubernetes_controller: {}, kubernetes_worker: {}}
    health: HEALTH_HEALTHY
    heartbeat_age: <string>
node config get node-1:
  name: node-1
  network: {links: [{addresses: [10.147.250.11/24]}]}
user list:
  - {name: owner, role: USER_ROLE_ADMIN, key_id: <string>}
  - {name: colleague, role: USER_ROLE_VIEWER, key_id: <string>}
  - {name: late, role: USER_ROLE_OPERATOR, expires: <string>}
user add another --role viewer:
  text: <string>
  invitation: {name: another, role: USER_ROLE_VIEWER, expires: <string>}
ticket list:
  - {id: <string>, expires: <string>, max_uses: 1, uses: 0, roles: {kubernetes_worker: {}}, auto_approve: true}
ticket create:
  text: <string>
  ticket: {id: <string>, expires: <string>, max_uses: 1, uses: 0, auto_approve: false}
cluster status:
  members: [{node_id: metropolis-3028ed2a3cd4c2c453f8ef13d4bf5dad, name: node-1, learner: false, alive: true}]
  leader_id: metropolis-3028ed2a3cd4c2c453f8ef13d4bf5dad
  raft_leader_id: metropolis-3028ed2a3cd4c2c453f8ef13d4bf5dad
  failures_tolerated: 0
  settings: {name: local}
cluster config get:
  name: local
  network: {pod_cidr: 10.192.0.0/11, service_cidr: 10.224.0.0/16, domain: cluster.local}
  api: {address: 10.147.250.2, names: []}
  certificates: {lifetime: 2592000s}
  etcd: {quota_bytes: "4294967296"}
  snapshots: {interval: 2592000s, keep: 3}
  registries: [{host: images.example.com, login: {username: puller, password: (hidden)}}]
cluster events:
  - {time: <string>, kind: EVENT_KIND_CHANGE, user: owner, node_id: <string>, node_name: node-2, message: <string>}
cluster health: {healthy: true, nodes: 1, findings: []}
cluster backup FILE --key DIR/recovery.key:
  file: <string>
  key_file: <string>
  backup: {cluster_name: local, epoch: "1", revision: <string>, time: <string>, key_id: "0ef78a435577", size_bytes: <string>, sha256: <string>}
cluster snapshots:
  - {node: node-1, id: <string>, backup: {cluster_name: local, key_id: "0ef78a435577"}}
cluster support FILE: {file: <string>, missing: []}
monitoring export FILE: {directory: <string>, targets: <float64>}
debug tree node-1:
  - {path: roleserver, state: <string>, since: <string>, restarts: <float64>, last_error: <string>, note: <string>}
node logs node-1 --tail 1: {time: <string>, path: <string>, severity: <string>, message: <string>}
