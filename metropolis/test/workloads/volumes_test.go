package workloads

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const volumeDir = "/var/lib/metropolis/volumes"

const volumeClaims = `
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files, labels: {app: keeper}}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw, labels: {app: keeper}}
spec: {accessModes: [ReadWriteOncePod], volumeMode: Block, resources: {requests: {storage: 16Mi}}}
`

// volumeKeeper is a DaemonSet so that a drain leaves it running.
const volumeKeeper = `
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: keeper}
spec:
  selector: {matchLabels: {app: keeper}}
  template:
    metadata: {labels: {app: keeper}}
    spec:
      nodeSelector: {kubernetes.io/hostname: node-2}
      securityContext: {fsGroup: 2000}
      containers:
        - name: files
          image: ` + cluster.DemoImage + `
          securityContext: {runAsUser: 1000, runAsGroup: 1000}
          volumeMounts: [{name: files, mountPath: /data}]
        - name: raw
          image: ` + cluster.DemoImage + `
          args: [httpd, -f, -p, "8081"]
          volumeDevices: [{name: raw, devicePath: /dev/raw}]
      terminationGracePeriodSeconds: 1
      volumes:
        - {name: files, persistentVolumeClaim: {claimName: files}}
        - {name: raw, persistentVolumeClaim: {claimName: raw}}
`

// volumeDriver mounts as a CSI driver's node plugin does.
const volumeDriver = `
apiVersion: v1
kind: Pod
metadata: {name: driver, labels: {app: driver}}
spec:
  nodeName: node-3
  containers:
    - name: driver
      image: ` + cluster.DemoImage + `
      securityContext: {privileged: true}
      volumeMounts:
        - {name: plugins, mountPath: /plugins, mountPropagation: Bidirectional}
        - {name: pods, mountPath: /pods, mountPropagation: Bidirectional}
        - {name: registry, mountPath: /registration}
  volumes:
    - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}}
    - {name: pods, hostPath: {path: /var/lib/kubelet/pods, type: Directory}}
    - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
`

// A volumeStory is that of two volumes on node-2, and the pod that uses them.
type volumeStory struct {
	*cluster.Cluster
	pod        cluster.Pod
	files, raw string // the PersistentVolumes
}

func testVolumes(t *testing.T, c *cluster.Cluster) {
	s := &volumeStory{Cluster: c}
	_ = t.Run("bind at first use", s.bind) &&
		t.Run("mounts propagate", s.propagate) &&
		t.Run("expand", s.expand) &&
		t.Run("kill the node", s.kill) &&
		t.Run("drop the worker role while busy", s.dropRole) &&
		t.Run("reclaim", s.reclaim)
}

func (s *volumeStory) shell(t *testing.T, container, script string) string {
	t.Helper()
	return s.Kubectl(t, "exec "+s.pod.Name+" -c "+container+" -- sh -c", script)
}

func (s *volumeStory) checkData(t *testing.T) {
	t.Helper()
	s.pod = s.AwaitPod(t, "app=keeper")
	var note string
	cluster.Eventually(t, "the kubelet to know its pods", func() (err error) {
		note, err = s.TryKubectl("exec " + s.pod.Name + " -c files -- cat /data/note")
		return err
	})
	cluster.Must(t, cluster.Contains(note, "precious"))
	cluster.Must(t, cluster.Contains(s.shell(t, "raw", "head -c 8 /dev/raw"), "precious"))
}

// loopDevices lists the host's loop devices that serve the two volumes, the kubelet's own included.
func (s *volumeStory) loopDevices(t *testing.T) (found []string) {
	t.Helper()
	paths, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	cluster.Must(t, err)
	for _, path := range paths {
		backing, _ := os.ReadFile(path) // empty if it has detached since
		if strings.Contains(string(backing), s.files) || strings.Contains(string(backing), s.raw) {
			found = append(found, path)
		}
	}
	return found
}

func (s *volumeStory) awaitNoLoopDevices(t *testing.T) {
	t.Helper()
	cluster.Eventually(t, "the loop devices to detach", func() error {
		if left := s.loopDevices(t); len(left) > 0 {
			return fmt.Errorf("%q remain", left)
		}
		return nil
	})
}

func (s *volumeStory) bind(t *testing.T) {
	s.Kubectl(t, "apply --filename", cluster.File(t, "claims.yaml", volumeClaims))
	cluster.Must(t, cluster.Contains(s.Kubectl(t, "get pvc files"), "Pending"))
	s.Kubectl(t, "apply --filename", cluster.File(t, "keeper.yaml", volumeKeeper))
	s.pod = s.AwaitPod(t, "app=keeper")
	s.files = s.Kubectl(t, "get pvc files -o jsonpath={.spec.volumeName}")
	s.raw = s.Kubectl(t, "get pvc raw -o jsonpath={.spec.volumeName}")
	if devices := s.loopDevices(t); len(devices) != 3 {
		t.Errorf("want a loop device for each volume, and the kubelet's: got %q", devices)
	}

	cluster.Must(t, cluster.Contains(s.shell(t, "files", "echo precious >/data/note; sync /data/note /data; stat -c %u:%g /data/note"), "1000:2000"))
	cluster.Must(t, cluster.Contains(s.shell(t, "files", "dd if=/dev/zero of=/data/big bs=1M count=33 2>&1; rm /data/big"), "No space left"))
	s.shell(t, "raw", "echo precious | dd of=/dev/raw conv=fsync")
}

func (s *volumeStory) propagate(t *testing.T) {
	s.Kubectl(t, "apply --filename", cluster.File(t, "driver.yaml", volumeDriver))
	s.AwaitPod(t, "app=driver")
	s.Kubectl(t, "exec driver -- sh -c", "mkdir /plugins/staged && mount -t tmpfs staged /plugins/staged && touch /plugins/staged/seen")
	_, err := os.Stat(s.Node(t, "node-3").Path("/var/lib/kubelet/plugins/staged/seen"))
	cluster.Must(t, err)
	s.Kubectl(t, "exec driver -- sh -c", "umount /plugins/staged && rmdir /plugins/staged")
	s.Kubectl(t, "delete pod driver --wait=false")
}

// expand takes the pod away for a while, which only a host without CAP_SYS_RESOURCE needs. Were it
// only deleted, its successor could come in time to keep the volume mounted.
func (s *volumeStory) expand(t *testing.T) {
	s.Kubectl(t, "patch pvc files raw --patch", `{"spec": {"resources": {"requests": {"storage": "96Mi"}}}}`)
	s.Kubectl(t, "wait pv", s.files, s.raw, "--for=jsonpath={.spec.capacity.storage}=96Mi")
	s.Kubectl(t, "annotate pod", s.pod.Name, "look=now") // or the kubelet looks within a minute or two
	s.Kubectl(t, "wait pvc raw --for=jsonpath={.status.capacity.storage}=96Mi --timeout 2m")
	cluster.Must(t, cluster.Contains(s.shell(t, "raw", "blockdev --getsize64 /dev/raw"), fmt.Sprint(96<<20)))

	place := func(node string) {
		s.Kubectl(t, "patch daemonset keeper --patch", `{"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "`+node+`"}}}}}`)
	}
	place("nowhere")
	s.awaitNoLoopDevices(t)
	place("node-2")
	s.checkData(t)
	s.Kubectl(t, "wait pvc files --for=jsonpath={.status.capacity.storage}=96Mi --timeout 2m")
	s.shell(t, "files", "dd if=/dev/zero of=/data/big bs=1M count=64 && rm /data/big")
}

func (s *volumeStory) kill(t *testing.T) {
	s.Node(t, "node-2").Process(t, "metropolis-node").Signal(t, unix.SIGKILL)
	s.AwaitService(t, "node-2", "roleserver.worker.kubelet", "return", func(service *pb.ServiceStatus) bool {
		return service.GetState() == supervisor.StateHealthy.String()
	})
	before := s.pod
	if s.checkData(t); s.pod != before {
		t.Errorf("the pod restarted with the node process: %+v, then %+v", before, s.pod)
	}

	s.Metroctl(t, "local kill node-2")
	s.awaitNoLoopDevices(t)
	s.startWithoutFile(t)
	s.checkData(t)
}

// startWithoutFile starts node-2 with a volume's file out of place, and puts that back once it has been missed.
func (s *volumeStory) startWithoutFile(t *testing.T) {
	node := s.Node(t, "node-2")
	file, aside := filepath.Join(node.Disk(volumeDir), s.files), node.Disk("/var/aside")
	cluster.Must(t, os.Rename(file, aside))
	s.Metroctl(t, "local start node-2")
	cluster.Eventually(t, "an event and health to say that the data is missing", func() error {
		report, _ := s.TryMetroctl("cluster health") // It must fail.
		events := s.Kubectl(t, "get events --field-selector reason=FailedMount")
		return errors.Join(cluster.Contains(report, "(volume)", s.files, "default/files"), cluster.Contains(events, s.files+" is missing"))
	})
	if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("a blank volume was made: %v", err)
	}
	cluster.Must(t, os.Rename(aside, file))
}

func (s *volumeStory) dropRole(t *testing.T) {
	node := s.Node(t, "node-2")
	paths, err := filepath.Glob(node.Path("/var/lib/kubelet/pods/*/volumes/*/" + s.files + "/mount/note"))
	if err != nil || len(paths) != 1 {
		t.Fatalf("want one mount of the volume, got %q, %v", paths, err)
	}
	busy, err := os.Open(paths[0])
	cluster.Must(t, err)
	defer busy.Close()

	for _, words := range []string{"node remove role kw", "node delete", "local wipe"} {
		cluster.MustContain(t, s.Refusal(t, words, "node-2"), "default/files", "default/raw", "nothing was changed")
	}
	cluster.MustContain(t, s.Refusal(t, "volume delete --yes", s.files), "the pod default/"+s.pod.Name)
	s.Metroctl(t, "node remove role kw node-2 --no-wait --yes")
	s.AwaitService(t, "node-2", "roleserver.worker", "name the busy volume", func(service *pb.ServiceStatus) bool {
		return cluster.Contains(service.GetLastError(), s.files, "busy") == nil
	})
	cluster.Must(t, busy.Close())
	s.Metroctl(t, "node remove role kw node-2")
	s.awaitNoLoopDevices(t)
	if mounts, err := os.ReadFile(node.Path("/proc/1/mounts")); err != nil || strings.Contains(string(mounts), "/var/lib/kubelet/") {
		t.Errorf("want none of the kubelet's mounts, got %v:\n%s", err, mounts)
	}
	if processes, err := node.Processes(); err != nil || len(processes) != 2 {
		t.Errorf("want only init and the node process, got %v, %v", processes, err)
	}

	cluster.MustContain(t, s.Metroctl(t, "volume list node-2"), "default/files", "stranded")
	cluster.Eventually(t, "health to name the claim", func() error {
		report, _ := s.TryMetroctl("cluster health") // It must fail.
		return cluster.Contains(report, "default/files", "node add role kw node-2")
	})

	s.Metroctl(t, "node add role kw node-2")
	s.checkData(t)
}

func (s *volumeStory) reclaim(t *testing.T) {
	s.Kubectl(t, "patch pv", s.files, "--patch", `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
	s.Kubectl(t, "delete daemonset/keeper pvc/files pvc/raw")
	s.Kubectl(t, "wait --for=delete --timeout 2m pv", s.raw)
	s.awaitNoLoopDevices(t)
	disk := s.Node(t, "node-2").Disk(volumeDir)
	if _, err := os.Stat(filepath.Join(disk, s.raw)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the deleted volume's file: got %v", err)
	}
	s.Kubectl(t, "wait --for=jsonpath={.status.phase}=Released pv", s.files)
	_, err := os.Stat(filepath.Join(disk, s.files))
	cluster.Must(t, err)

	s.Metroctl(t, "volume adopt", s.files, "default/again")
	s.Kubectl(t, "delete pvc/again pv/"+s.files)
	cluster.MustContain(t, s.Metroctl(t, "volume list"), s.files, "default/again", "orphaned")
	s.Metroctl(t, "volume delete --yes", s.files)
	if _, err := os.Stat(filepath.Join(disk, s.files)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the file of the volume that was retained, and then deleted: got %v", err)
	}
}
