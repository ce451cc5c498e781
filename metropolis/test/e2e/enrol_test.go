package e2e

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/test/internal/cluster"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

type enrolment struct {
	*cluster.Cluster
	web cluster.Pod // on node-1

	deleted *pb.Node // the first node-2
	usedUp  string   // the ticket that admitted the second
}

func TestEnrolment(t *testing.T) {
	e := &enrolment{Cluster: cluster.New(t)}

	step(t, "one node starts", func(t *testing.T) {
		e.Up(t, "")
		e.web = e.RunPod(t, "web", "node-1")
	})
	step(t, "a new node waits for approval", e.addNode)
	step(t, "once approved, it can be a worker", e.approve)
	step(t, "deleted while dead, its kubelet's certificate is refused", e.deleteDeadWorker)
	step(t, "it comes back, is refused, and says so", e.returnDeleted)
	step(t, "a ticket pasted with a newline enrols a worker unattended", e.joinByTicket)
	step(t, "used, revoked and expired tickets admit no one", e.refuseTickets)
	step(t, "a second machine cannot take a name", e.claimName)
	step(t, "another cluster runs beside this one", e.sideBySide)
}

func (e *enrolment) addNode(t *testing.T) {
	contains(t, e.Metroctl(t, "local add-node"), "node approve node-2")
	waiting := e.Record(t, "node-2")
	cluster.Equal(t, "its state", waiting.GetState(), pb.NodeState_NODE_STATE_NEW)
	contains(t, e.Metroctl(t, "node approve"), waiting.GetId())
	contains(t, e.Refusal(t, "node add role kw node-2"), "waiting for approval")
	e.Node(t, "node-2").AwaitConsole(t, "waiting for approval")
}

func (e *enrolment) approve(t *testing.T) {
	e.Metroctl(t, "node approve node-2")
	contains(t, e.Warnings(t, "node approve --all"), "No node is waiting")
	node := e.Node(t, "node-2")
	runsOnly(t, node)
	var parameters storedv1.Parameters
	must(t, storage.Load(node.Disk(storage.ParametersFile), &parameters))
	cluster.Equal(t, "the length of its saved ticket", len(parameters.GetTicket()), 0)

	e.Metroctl(t, "node add role kw node-2")
	pod := e.RunPod(t, "second", "node-2")
	cluster.Eventually(t, "pods to reach each other", func() error { return e.web.Reach(pod.Process) })
}

func (e *enrolment) deleteDeadWorker(t *testing.T) {
	saved, err := os.ReadFile(e.Node(t, "node-2").Path(storage.RunDir + "/worker/credentials/kubelet-client.pem"))
	must(t, err)
	pair, err := tls.X509KeyPair(saved, saved)
	must(t, err)
	config := e.TLS()
	config.Certificates, config.GetClientCertificate = []tls.Certificate{pair}, nil
	// Any kubelet may list Services, whether or not its Node exists.
	asKubelet := func() error {
		url := "https://" + ports.On(e.APIAddress().String(), ports.APIServer) + "/api/v1/services"
		_, err := cluster.Fetch(&http.Transport{TLSClientConfig: config}, url, nil)
		return err
	}
	must(t, asKubelet())

	e.Metroctl(t, "local kill node-2")
	e.deleted = e.AwaitRecord(t, "node-2", "time out", func(n *pb.Node) bool { return n.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT })
	e.Metroctl(t, "node delete node-2 --yes")
	e.Kubectl(t, "wait --for delete node/node-2 --timeout 1m")
	contains(t, fmt.Sprint(asKubelet()), "403", "is not a KubernetesWorker of this cluster")
}

func (e *enrolment) returnDeleted(t *testing.T) {
	e.Metroctl(t, "local start node-2")
	node := e.Node(t, "node-2")
	const verdict = "this node was deleted from the cluster"
	node.AwaitConsole(t, verdict)
	contains(t, e.Metroctl(t, "debug tree node-2"), verdict)
	contains(t, e.Refusal(t, "node describe", node.Address.String()), "has been deleted")
	e.AwaitService(t, "node-2", "roleserver.worker", "end", func(s *pb.ServiceStatus) bool {
		return s.GetState() == "done" || s.GetState() == "idle"
	})
	runsOnly(t, node)
	cluster.Equal(t, "the nodes", e.Metroctl(t, "node list --columns name"), "NAME\nnode-1\n")
	cluster.Equal(t, "the Nodes", e.Kubectl(t, "get nodes -o name"), "node/node-1\n")
	if e.web.Reach(node.Init()) == nil {
		t.Error("it still reaches the pod network")
	}
}

func (e *enrolment) ticket(t *testing.T, flags string) (id, text string) {
	t.Helper()
	created, err := cluster.Get[pb.CreateTicketResponse](e.Cluster, "ticket create "+flags)
	must(t, err)
	return created.GetTicket().GetId(), created.GetText()
}

func (e *enrolment) joinByTicket(t *testing.T) {
	contains(t, e.Refusal(t, "ticket create --uses 2 --roles cm"), "at most the worker role")
	id, text := e.ticket(t, "--roles kw --auto-approve")
	e.usedUp = text
	e.Reinstall(t, "node-2", "node-2", text[:40]+"\n"+text[40:]+"\r\n")
	joined := e.AwaitRecord(t, "node-2", "work", func(n *pb.Node) bool { return n.GetStatus().GetRunning().GetKubernetesWorker() != nil })
	if joined.GetId() == e.deleted.GetId() {
		t.Error("it has the deleted node's ID")
	}
	cluster.Equal(t, "its pod range, which the deletion freed", joined.GetPodCidr(), e.deleted.GetPodCidr())
	pod := e.RunPod(t, "third", "node-2")
	cluster.Eventually(t, "pods to reach each other", func() error { return e.web.Reach(pod.Process) })

	tickets, err := cluster.List[pb.Ticket](e.Cluster, "ticket list")
	must(t, err)
	if !slices.ContainsFunc(tickets, func(ticket *pb.Ticket) bool { return ticket.GetId() == id && ticket.GetUses() == 1 }) {
		t.Errorf("want one use of %s in %v", id, tickets)
	}
}

func (e *enrolment) refuseTickets(t *testing.T) {
	e.Metroctl(t, "local add-node")
	e.Metroctl(t, "node delete node-3 --yes")
	id, revoked := e.ticket(t, "--auto-approve")
	e.Metroctl(t, "ticket revoke", id)
	_, expired := e.ticket(t, "--auto-approve --lifetime 1ms")

	for _, c := range []struct{ ticket, cause string }{
		{e.usedUp, "is used up"},
		{revoked, "it was revoked"},
		{expired, "expired"},
		{revoked[:len(revoked)-8], "cut short"},
	} {
		e.Reinstall(t, "node-3", "node-3", c.ticket).AwaitConsole(t, "boot failed: ", c.cause)
	}
	cluster.Equal(t, "the nodes", e.Metroctl(t, "node list --columns name"), "NAME\nnode-1\nnode-2\n")
}

func (e *enrolment) claimName(t *testing.T) {
	list := func() string { return e.Metroctl(t, "node list --columns id,name,state,address,health,roles") }
	before := list()
	_, ticket := e.ticket(t, "--roles kw --auto-approve")
	e.Reinstall(t, "node-3", "node-2", ticket).AwaitConsole(t, "the name node-2 belongs to node "+e.Record(t, "node-2").GetId())
	cluster.Equal(t, "the nodes", list(), before)
	e.Metroctl(t, "local kill node-3")
}

func (e *enrolment) sideBySide(t *testing.T) {
	e.Metroctl(t, "local up --name other")
	cluster.Equal(t, "the new context's nodes", e.Metroctl(t, "node list --columns name"), "NAME\nnode-1\n")
	cluster.Equal(t, "the new context's pods", e.Metroctl(t, "kubectl get pods -o name"), "")
	contains(t, e.Metroctl(t, "--context local kubectl get pods -o name"), "pod/web")

	other := e.NodeOf(t, "other", "node-1").Address.String()
	e.Metroctl(t, "node list --endpoints", other)
	e.Refusal(t, "node list --context local --timeout 2s --endpoints", other)

	e.Metroctl(t, "local down --yes")
	if list := e.Metroctl(t, "local list"); strings.Contains(list, "other") {
		t.Errorf("it is still listed:\n%s", list)
	}
	e.Metroctl(t, "context use local")
	e.AwaitMembers(t, "node-1")
	cluster.Equal(t, "the first cluster's pod", e.AwaitPod(t, "name=web"), e.web)
}
