# Describes the built-in driver to upstream's tests of external storage.
StorageClass: {FromExistingClassName: local}
DriverInfo:
  Name: volumes.metropolis.local
  SupportedSizeRange: {Min: 128Mi}
  SupportedFsType: {"": {}, ext4: {}}
  SupportedMountOption: {noatime: {}}
  TopologyKeys: [metropolis.local/node-id]
  Capabilities:
    persistence: true
    block: true
    fsGroup: true
    exec: true
    multipods: true
    singleNodeVolume: true
    topology: true
    capacity: true
    controllerExpansion: true
    nodeExpansion: true
    onlineExpansion: true
    offlineExpansion: true
    readWriteOncePod: true
