package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

type message[M any] interface {
	*M
	proto.Message
}

// Get runs a metroctl command that prints one message.
func Get[M any, P message[M]](c *Cluster, words string, args ...string) (P, error) {
	text, err := c.TryMetroctl("-o json "+words, args...)
	if err != nil {
		return nil, err
	}
	m := P(new(M))
	return m, protojson.Unmarshal([]byte(text), m)
}

// List runs a metroctl command that prints a list of messages.
func List[M any, P message[M]](c *Cluster, words string, args ...string) ([]P, error) {
	text, err := c.TryMetroctl("-o json "+words, args...)
	if err != nil {
		return nil, err
	}
	var items []json.RawMessage
	if err := json.Unmarshal([]byte(text), &items); err != nil {
		return nil, err
	}
	list := make([]P, len(items))
	for i, item := range items {
		list[i] = new(M)
		if err := protojson.Unmarshal(item, list[i]); err != nil {
			return nil, err
		}
	}
	return list, nil
}

// Record returns the cluster's record of a node.
func (c *Cluster) Record(t *testing.T, name string) *pb.Node {
	t.Helper()
	return c.AwaitRecord(t, name, "be listed", func(*pb.Node) bool { return true })
}

// AwaitRecord waits until ok accepts the cluster's record of a node, and returns that.
func (c *Cluster) AwaitRecord(t *testing.T, name, what string, ok func(*pb.Node) bool) (node *pb.Node) {
	t.Helper()
	Eventually(t, name+" to "+what, func() error {
		nodes, err := List[pb.Node](c, "node list")
		if err != nil {
			return err
		}
		i := slices.IndexFunc(nodes, func(n *pb.Node) bool { return n.GetName() == name })
		if i < 0 {
			return errors.New("it is not listed")
		}
		if node = nodes[i]; !ok(node) {
			return fmt.Errorf("its record is %v", node)
		}
		return nil
	})
	return node
}

// AwaitReturn waits until the nodes, under the same IDs, report from a later boot than in these
// records, and run all their roles.
func (c *Cluster) AwaitReturn(t *testing.T, before ...*pb.Node) {
	t.Helper()
	for _, old := range before {
		c.AwaitRecord(t, old.GetName(), "return", func(n *pb.Node) bool {
			return n.GetId() == old.GetId() && n.GetHealth() == pb.Health_HEALTH_HEALTHY &&
				n.GetStatus().GetBootId() != old.GetStatus().GetBootId() && held(n.GetStatus().GetRunning()) == held(n.GetRoles())
		})
	}
}

func held(roles *pb.Roles) [3]bool {
	return [3]bool{roles.GetConsensusMember() != nil, roles.GetKubernetesController() != nil, roles.GetKubernetesWorker() != nil}
}

// Leaders names the nodes whose curator and whose etcd lead.
type Leaders struct{ Curator, Raft string }

// AwaitMembers waits until exactly these nodes are members, all vote and are alive, and they have
// their leaders.
func (c *Cluster) AwaitMembers(t *testing.T, names ...string) (leaders Leaders) {
	t.Helper()
	want := slices.Sorted(slices.Values(names))
	Eventually(t, fmt.Sprint("the members to be ", want), func() error {
		status, err := Get[pb.GetClusterResponse](c, "cluster status")
		if err != nil {
			return err
		}
		var got []string
		nameOf := map[string]string{}
		for _, m := range status.GetMembers() {
			if m.GetLearner() || !m.GetAlive() {
				return fmt.Errorf("one is %v", m)
			}
			got, nameOf[m.GetNodeId()] = append(got, m.GetName()), m.GetName()
		}
		slices.Sort(got)
		leaders = Leaders{Curator: nameOf[status.GetLeaderId()], Raft: nameOf[status.GetRaftLeaderId()]}
		if !slices.Equal(got, want) || leaders.Curator == "" || leaders.Raft == "" {
			return fmt.Errorf("they are %v, led by %+v", got, leaders)
		}
		if tolerated := int(status.GetFailuresTolerated()); tolerated != (len(want)-1)/2 {
			return fmt.Errorf("they tolerate %d failures", tolerated)
		}
		return nil
	})
	return leaders
}

// AwaitService waits until ok accepts a service in a node's `debug tree`.
func (c *Cluster) AwaitService(t *testing.T, node, path, what string, ok func(*pb.ServiceStatus) bool) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%s of %s to %s", path, node, what), func() error {
		tree, err := List[pb.ServiceStatus](c, "debug tree", node)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(tree, func(s *pb.ServiceStatus) bool { return s.GetPath() == path })
		if i < 0 {
			return errors.New("it is not in the tree")
		}
		if !ok(tree[i]) {
			return fmt.Errorf("it is %v", tree[i])
		}
		return nil
	})
}
