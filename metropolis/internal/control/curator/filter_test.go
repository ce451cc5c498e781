package curator

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestFilters(t *testing.T) {
	c := newCluster(t)
	worker := c.enrol("worker", "kw")
	check(t, worker.report(&pb.NodeStatus{ExternalAddress: "10.1.0.2"}))
	check(t, worker.label("rack", "a"))
	check(t, worker.heartbeat())
	c.keepHearing(worker)
	_, secret := c.ticket(&pb.CreateTicketRequest{})
	check(t, c.newNode("new").register(secret))

	for filter, want := range map[string]string{
		` `: "first new worker",
		`node.status.external_address=="10.1.0.2"`: "worker",
		`has(node.roles.kubernetes_worker)`:        "worker",
		`!has(node.roles.kubernetes_worker)`:       "first new",
		`node.labels["rack"] == "a"`:               "worker",
		`node.labels == {"rack": "a"}`:             "worker",
		`node.labels.exists(k, k.startsWith("r"))`: "worker",
		`node.state == NodeState.NODE_STATE_NEW`:   "new",
		`node.health == Health.HEALTH_HEALTHY`:     "worker",
		`false`:                                    "",
	} {
		nodes, err := c.nodes(filter)
		var names []string
		for _, n := range nodes {
			names = append(names, n.GetName())
		}
		if got := strings.Join(names, " "); got != want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", filter, got, err, want)
		}
	}
}

func TestBadFilters(t *testing.T) {
	c := newCluster(t)
	for filter, cause := range map[string]string{
		`node.`:                               "column",
		`node.nmae == "a"`:                    "nmae",
		`node.name`:                           "true or false",
		`1 / (size(node.name) - 5) == 1`:      "fails on first",
		`node.name.matches("(")`:              "regexp",
		strings.Repeat("true || ", 600) + "1": "limit",
		strings.Repeat("(", 2000) + "true":    "bad filter",
		strings.Repeat("[0,1,2,3,4,5,6,7,8,9].all(x, ", 9) + "true" + strings.Repeat(")", 9): "too costly",
		// These multiply a string, a list and a type at each step.
		`["aaaaaaaaaaaaaaaa"]` + strings.Repeat(".map(x, x+x+x+x)", 20) + ".size() == 1": "too costly",
		"[[0]" + strings.Repeat(".map(x, [x, x])", 12) + "].all(y, y == y)":              "too costly",
		"[0]" + strings.Repeat(".map(x, {x: x})", 12) + ".size() == 1":                   "too costly",
	} {
		refused(t, errorOf(c.nodes(filter)), codes.InvalidArgument, cause)
	}
}
