package daytwo

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/test/internal/cluster"
	pb "metropolis.local/proto/metropolis/v1"
)

// upkeep is three members, of which node-1 is the controller.
type upkeep struct {
	*cluster.Cluster
	nodes      []string
	controller kubernetes.Interface
	// stored names the ConfigMaps whose writes were acknowledged.
	stored []string
}

func TestUpkeep(t *testing.T) {
	u := &upkeep{Cluster: cluster.New(t), nodes: []string{"node-1", "node-2", "node-3"}}

	step(t, "the only member keeps its damaged data", u.damageOnlyCopy)
	step(t, "two more join", u.grow)
	step(t, "a member with a damaged database is re-seeded", u.damageOne)
	step(t, "a budget holds a drain up", u.beginDrain)
	step(t, "live data fills etcd", u.fill)
	step(t, "every node restarts, and status and backup work", u.restartFull)
	step(t, "one command repairs it, in mid-drain and with a member off", u.repair)
}

// memberFile returns where the host keeps a file of the data of a node's present member.
func (u *upkeep) memberFile(t *testing.T, name, pattern string) string {
	t.Helper()
	files, err := filepath.Glob(u.Node(t, name).Disk("/state/etcd/*/member/" + pattern))
	must(t, err)
	cluster.Equal(t, "the files that match "+pattern, len(files), 1)
	return files[0]
}

func (u *upkeep) damageOnlyCopy(t *testing.T) {
	u.Up(t, "--config "+cluster.File(t, "cluster.yaml", "etcd: {quota: 16Mi}"))
	u.controller = u.KubernetesAt(u.Node(t, "node-1").Address)
	u.Metroctl(t, "node remove role kw node-1")
	u.Metroctl(t, "local kill node-1")
	log := u.memberFile(t, "node-1", "wal/*.wal")
	sound, err := os.ReadFile(log)
	must(t, err)
	must(t, os.WriteFile(log, bytes.Replace(sound, []byte("/curator/"), []byte("/Curator/"), 1), 0o600))

	u.Metroctl(t, "local start --no-wait node-1")
	u.AwaitService(t, "node-1", "roleserver.consensus", "name the damage", func(s *pb.ServiceStatus) bool {
		return strings.Contains(s.GetNote(), "damaged") && strings.Contains(s.GetNote(), "crc mismatch")
	})
	u.Metroctl(t, "local kill node-1")
	cluster.Equal(t, "the log", u.memberFile(t, "node-1", "wal/*.wal"), log)
	must(t, os.WriteFile(log, sound, 0o600))
	u.Metroctl(t, "local start node-1")
}

func (u *upkeep) grow(t *testing.T) {
	u.Metroctl(t, "local add-node")
	u.Metroctl(t, "local add-node")
	u.Metroctl(t, "node approve node-2 node-3")
	u.Metroctl(t, "node add role cm node-2 node-3")
	u.AwaitMembers(t, u.nodes...)
}

func (u *upkeep) store(t *testing.T, name string, size int) error {
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, BinaryData: map[string][]byte{"data": make([]byte, size)}}
	_, err := u.controller.CoreV1().ConfigMaps(metav1.NamespaceDefault).Create(t.Context(), object, metav1.CreateOptions{})
	if err == nil {
		u.stored = append(u.stored, name)
	}
	return err
}

// awaitWhole waits until all three vote, and Kubernetes takes a write and has lost none.
func (u *upkeep) awaitWhole(t *testing.T) {
	t.Helper()
	u.AwaitMembers(t, u.nodes...)
	cluster.Eventually(t, "a write", func() error { return u.store(t, strings.ToLower(rand.Text()), 1) })
	cluster.Eventually(t, "all that was stored", func() error {
		_, err := u.TryKubectl("get configmap", u.stored...)
		return err
	})
}

// damageOne takes the controller, whose apiserver then reads from the new copy.
func (u *upkeep) damageOne(t *testing.T) {
	u.awaitWhole(t)
	former := u.Record(t, "node-1").GetSeat().GetMemberId()
	u.Metroctl(t, "local kill node-1")
	database := u.memberFile(t, "node-1", "snap/db")
	data, err := os.ReadFile(database)
	must(t, err)
	_, _ = rand.Read(data[2*os.Getpagesize():]) // All but its header.
	must(t, os.WriteFile(database, data, 0o600))

	u.Metroctl(t, "local start node-1")
	u.AwaitRecord(t, "node-1", "join as a new member", func(n *pb.Node) bool { return n.GetSeat() != nil && n.GetSeat().GetMemberId() != former })
	u.awaitWhole(t)
	aside, err := os.ReadFile(u.Node(t, "node-1").Disk("/state/etcd.damaged/member/snap/db"))
	must(t, err)
	cluster.Equal(t, "the damaged database is kept", bytes.Equal(aside, data), true)
	contains(t, u.Runbook(t, "upkeep.md", "A member's data is damaged", map[string]string{"NODE": "node-1"}), "etcd's data is damaged", "Failures tolerated:")
}

// beginDrain leaves an operation that cannot end by itself.
func (u *upkeep) beginDrain(t *testing.T) {
	u.Metroctl(t, "node add role kw node-2")
	u.RunPod(t, "guarded", "node-2")
	u.Kubectl(t, "create poddisruptionbudget guard --min-available 1 --selector name=guarded")
	api := u.Client(t, u.Node(t, "node-1"))
	_, err := client.Call(t.Context(), api, api.UpdateNodeRoles, &pb.UpdateNodeRolesRequest{
		Node: &pb.NodeSelector{By: &pb.NodeSelector_Id{Id: u.Record(t, "node-2").GetId()}}, KubernetesWorker: new(false),
	})
	must(t, err)
	cluster.Eventually(t, "the drain to wait", func() error { return cluster.Contains(u.Metroctl(t, "operation list"), "default/guard") })
}

// stuck returns nil once a member asks for a repair.
func (u *upkeep) stuck() error {
	var errs []error
	for _, name := range u.nodes {
		tree, err := u.TryMetroctl("debug tree", name)
		if err == nil {
			err = cluster.Contains(tree, "etcd has reached its quota")
		}
		if err == nil {
			return nil
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// fill uses small objects. A write beside large ones copies them, and would fill etcd with free pages.
func (u *upkeep) fill(t *testing.T) {
	var n int
	cluster.Eventually(t, "etcd to stay full", func() error {
		for n++; u.store(t, "ballast-"+strconv.Itoa(n), 100<<10) == nil; n++ {
		}
		if err := u.stuck(); err != nil {
			return err
		}
		return u.beyondSelfHelp()
	})
}

var liveData = regexp.MustCompile(`holds ([0-9.]+) MiB of live data`)

// beyondSelfHelp returns nil if live data alone keeps etcd full, which takes 90% of the quota. A member
// also asks for a repair while it rests between two defragmentations, and the next may yet make room.
func (u *upkeep) beyondSelfHelp() error {
	_, refusal := u.TryMetroctl("cluster repair --quota 16Mi")
	if match := liveData.FindStringSubmatch(fmt.Sprint(refusal)); match != nil {
		if size, _ := strconv.ParseFloat(match[1], 64); size >= 0.9*16 {
			return nil
		}
	}
	return errors.Join(errors.New("room can still be made"), refusal)
}

func (u *upkeep) restartFull(t *testing.T) {
	u.Metroctl(t, "local kill", u.nodes...)
	u.Metroctl(t, "local start --no-wait", u.nodes...)
	cluster.Eventually(t, "the status", func() error {
		status, err := u.TryMetroctl("cluster status")
		return errors.Join(err, cluster.Contains(status, "etcd is full", "metroctl cluster repair"))
	})
	contains(t, u.Metroctl(t, "node list"), u.nodes...)
	contains(t, u.Refusal(t, "node label node-1 a=b"), "metroctl cluster repair")
	u.Metroctl(t, "cluster backup", cluster.File(t, "unused", "")+".backup")
}

func (u *upkeep) repair(t *testing.T) {
	contains(t, u.Refusal(t, "cluster repair --quota lots"), "not a size")
	contains(t, u.Refusal(t, "cluster repair --quota 16Mi"), "live data", "--quota")
	u.Metroctl(t, "local kill node-3")
	repaired := u.Runbook(t, "upkeep.md", "etcd is full", nil)
	t.Log(repaired)
	contains(t, repaired, "etcd takes writes")
	contains(t, u.Metroctl(t, "cluster config get"), "quota: 32Mi")
	contains(t, u.Refusal(t, "cluster repair --quota 16Mi"), "may only grow")
	contains(t, u.Metroctl(t, "operation list"), "node-2", "running")
	u.Metroctl(t, "local start node-3")
	u.awaitWhole(t)
	u.Kubectl(t, "delete poddisruptionbudget guard")
	u.AwaitRecord(t, "node-2", "lose the worker role", func(n *pb.Node) bool { return n.GetRoles().GetKubernetesWorker() == nil })
	cluster.Eventually(t, "the new setting to reach every member", func() error {
		if status := u.Metroctl(t, "cluster status"); strings.Contains(status, "New settings") {
			return errors.New(status)
		}
		return nil
	})

	members, err := cluster.List[pb.MemberUpkeep](u.Cluster, "cluster repair")
	must(t, err)
	cluster.Equal(t, "the members", len(members), len(u.nodes))
	for _, m := range members {
		cluster.Equal(t, fmt.Sprintf("the quota of %s after a second run", m.GetName()), m.GetQuotaBytes(), 32<<20)
	}
}
