package health

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "metropolis.local/proto/metropolis/v1"
)

const kubeletPath = "roleserver.worker.kubelet"

const starting, healthy = "starting", "healthy"

func now() time.Time                             { return time.Unix(2e9, 0) }
func ago(d time.Duration) *timestamppb.Timestamp { return timestamppb.New(now().Add(-d)) }

// world is a survey of n1, n2, ..., which are workers. The first three are also controllers.
type world struct{ *Survey }

func sound(count int) world {
	w, backends := world{&Survey{}}, &pb.Backends{}
	for i := 1; i <= count; i++ {
		name := fmt.Sprint("n", i)
		record := &pb.Node{Roles: &pb.Roles{KubernetesWorker: &pb.Roles_KubernetesWorker{}}, Health: pb.Health_HEALTH_HEALTHY}
		vitals := &pb.Vitals{
			Asked: ago(0), Answered: ago(0), PodNetwork: true,
			Disks: []*pb.DiskVitals{
				{Path: "/state", SizeBytes: 8 << 30, AvailableBytes: 7 << 30},
				{Path: "/var", SizeBytes: 1 << 40, AvailableBytes: 2 << 30, Inodes: 1000, FreeInodes: 500},
			},
			Certificates: []*pb.CertificateVitals{{Name: "kubelet", Issued: ago(time.Hour), Expires: ago(-time.Hour)}},
		}
		if i <= 3 {
			record.Roles.ConsensusMember, record.Roles.KubernetesController = &pb.Roles_ConsensusMember{}, &pb.Roles_KubernetesController{}
			record.Seat = &pb.Seat{MemberId: uint64(i)}
			vitals.Etcd = &pb.EtcdVitals{Answers: true, InQuorum: true, RaftIndex: uint64(i), SizeBytes: 20 << 20, UsedBytes: 10 << 20, QuotaBytes: 100 << 20}
			backends.Members = append(backends.Members, &pb.Backend{NodeId: "id-" + name, Curator: true})
		}
		record.Status = &pb.NodeStatus{Version: "v1", Running: proto.CloneOf(record.GetRoles())}
		reply := &pb.GetVitalsResponse{Status: &pb.GetStatusResponse{Node: proto.CloneOf(record), Backends: backends}, Vitals: vitals}
		for _, path := range []string{"", "roleserver.consensus", etcdPath, "roleserver.worker", kubeletPath} {
			reply.Services = append(reply.Services, &pb.ServiceStatus{Path: path, State: healthy, Since: ago(time.Hour)})
		}
		w.Nodes = append(w.Nodes, &Node{ID: "id-" + name, Name: name, Address: fmt.Sprint("192.0.2.", i), Record: record, Reply: reply, Asked: now(), Answered: now()})
	}
	w.probe(func(_, _ *Node) pb.Reach { return pb.Reach_REACH_EVERYTHING })
	return w
}

func (n *Node) service(path string) *pb.ServiceStatus {
	services := n.Reply.GetServices()
	return services[slices.IndexFunc(services, func(s *pb.ServiceStatus) bool { return s.GetPath() == path })]
}

func (w world) n(i int) *Node { return w.Nodes[i-1] }

func (w world) probe(reach func(from, to *Node) pb.Reach) {
	for from, targets := range w.planProbes() {
		from.Reaches = map[string]pb.Reach{}
		for _, to := range targets {
			from.Reaches[to.ID] = reach(from, to)
		}
	}
}

// cut lets only reach pass between a node and the others.
func (w world) cut(reach pb.Reach, node int, others ...int) {
	w.probe(func(from, to *Node) pb.Reach {
		for _, other := range others {
			if a, b := w.n(node), w.n(other); from == a && to == b || from == b && to == a {
				return reach
			}
		}
		return pb.Reach_REACH_EVERYTHING
	})
}

func (w world) kill(nodes ...int) {
	for _, i := range nodes {
		w.n(i).Reply, w.n(i).Silence = nil, "timed out"
	}
}

func (w world) loseQuorum() {
	w.NoCurator = "no curator is available"
	for _, n := range w.Nodes {
		if n.Record = nil; n.etcd() != nil {
			n.etcd().InQuorum = false
		}
	}
}

func (w world) skew(by time.Duration, nodes ...int) {
	for _, i := range nodes {
		w.n(i).Asked, w.n(i).Answered = now().Add(-by), now().Add(-by)
	}
}

func (w world) fail(node int, path, state string, secondsAgo ...float64) {
	s := w.n(node).service(path)
	s.State, s.Since, s.LastError, s.Restarts = state, ago(0), "boom", uint32(len(secondsAgo))
	for _, n := range secondsAgo {
		s.Failures = append(s.Failures, ago(time.Duration(n*float64(time.Second))))
	}
}

func (w world) alarm(member uint64, kind string) {
	for _, n := range w.Nodes[:3] {
		n.etcd().Alarms = append(n.etcd().Alarms, &pb.EtcdVitals_Alarm{MemberId: member, Kind: kind})
	}
}

func (w world) sync(span time.Duration, count uint64, median, tenth int) {
	ms := func(n int) *durationpb.Duration { return durationpb.New(time.Duration(n) * time.Millisecond) }
	w.n(2).etcd().Syncs = &pb.EtcdVitals_Syncs{
		Span: durationpb.New(span), Count: count, Median: ms(median), SlowestTenth: ms(tenth),
	}
}

// A scene is a fault in a cluster of four, and the findings that it must give, in order. Each is
// the start of "SEVERITY CHECK NODE: CAUSE", and after any " => ", a part of what to do next.
type scene struct {
	name  string
	fault func(world)
	want  []string
}

func is(name string, fault func(world), want ...string) scene { return scene{name, fault, want} }

func play(t *testing.T, scenes ...scene) {
	for _, s := range scenes {
		t.Run(s.name, func(t *testing.T) {
			w := sound(4)
			s.fault(w)
			got := judge(w.Survey)
			if !slices.EqualFunc(got, s.want, func(f Finding, want string) bool {
				start, next, _ := strings.Cut(want, " => ")
				return strings.HasPrefix(fmt.Sprintf("%s %s %s: %s", f.Severity, f.Check, f.Node, f.Cause), start) &&
					strings.Contains(f.Next, next) && strings.Contains(f.Next, "`metroctl ") && !strings.Contains(f.Next, "NODE")
			}) {
				t.Errorf(" got %q\nwant %q", got, s.want)
			}
		})
	}
}

const oneOut = "problem quorum : only 2 of etcd's 3 members are seen in its quorum, so it can lose 0 more"

func TestQuorum(t *testing.T) {
	play(t,
		is("sound", func(world) {}),
		is("a dead worker", func(w world) { w.kill(4); w.n(4).Record.HeartbeatAge = durationpb.New(time.Minute) },
			"problem node n4: it does not answer at 192.0.2.4: timed out; its last heartbeat was 1m0s ago => node delete n4"),
		is("a dead member", func(w world) { w.kill(2) }, oneOut+" => mend n2", "problem node n2"),
		is("nodes that were not asked", func(w world) { w.n(4).Reply = nil }, "problem node : time ran out before n4 => --timeout"),
		is("nodes that were not probed", func(w world) { w.n(4).Reaches = nil }, "problem node : time ran out before n4"),
		is("no heartbeats", func(w world) { w.n(4).Record.Health = pb.Health_HEALTH_HEARTBEAT_TIMEOUT }, "problem node n4: it runs, but no curator hears"),
		is("a curator that has just started", func(w world) { w.n(4).Record.Health = pb.Health_HEALTH_UNKNOWN }),
		is("a stalled member", func(w world) { w.n(2).vitals().Etcd = &pb.EtcdVitals{} }, oneOut, "problem etcd n2: its etcd runs, but is stalled"),
		is("a member that is cut off", func(w world) { w.n(2).etcd().InQuorum = false }, oneOut, "problem etcd n2: its etcd is cut off"),
		is("a member that has crashed", func(w world) { w.n(2).vitals().Etcd = &pb.EtcdVitals{}; w.fail(2, etcdPath, "backoff", 1) },
			oneOut, "problem etcd n2: its etcd is not up: roleserver.consensus.etcd is backoff (boom)"),
		is("a learner", func(w world) {
			w.n(3).Record.Seat.Learner, w.n(3).etcd().Learner, w.n(3).etcd().InQuorum = true, true, false
		},
			"problem etcd n3: its etcd is still a learner"),
		is("only the curators are down", func(w world) {
			w.loseQuorum()
			w.n(1).etcd().InQuorum, w.n(2).etcd().InQuorum, w.n(3).etcd().InQuorum = true, true, true
		},
			"problem quorum n1: etcd has a quorum, but no curator is available"),
		is("two dead members, and what follows from that", func(w world) { w.loseQuorum(); w.kill(1, 3); w.fail(4, kubeletPath, "backoff", 4, 3, 2, 1) },
			"problem quorum : etcd has no quorum: it needs 2 of its 3 members, and has only n2 => bring back n1, n3; only if that cannot be done, `metroctl cluster recover n2`",
			"problem node n1", "problem node n3"),
		is("a survivor that has restarted", func(w world) {
			w.loseQuorum()
			w.kill(1, 3)
			w.n(2).vitals().Etcd, w.n(2).service(etcdPath).State = &pb.EtcdVitals{}, starting
		}, "problem quorum  => recover n2", "problem node n1", "problem node n3"),
		is("two of four, of which the longer log is the staler", func(w world) {
			w.n(4).vitals().Etcd = &pb.EtcdVitals{Answers: true, QuotaBytes: 100 << 20, LogPosition: &pb.LogPosition{Term: 3, Index: 90}}
			backends := w.n(4).Reply.Status.Backends
			backends.Members = append(backends.Members, &pb.Backend{NodeId: "id-n4", Curator: true})
			w.loseQuorum()
			w.kill(1, 3)
			w.n(2).etcd().LogPosition = &pb.LogPosition{Term: 2, Index: 100}
		}, "problem quorum  => recover n4`, which is the freshest that could be asked: the log of n1, n3 may go further", "problem node n1", "problem node n3"),
		is("a damaged member is no survivor", func(w world) {
			w.loseQuorum()
			w.kill(1)
			w.n(3).vitals().Etcd, w.n(3).Reply.Services = &pb.EtcdVitals{}, []*pb.ServiceStatus{
				{Path: "roleserver.consensus", State: starting, Note: "damaged"}, {Path: "roleserver.consensus.reseed", State: starting},
			}
		}, "problem quorum  => recover n2", "problem node n1", "problem etcd n3: its etcd is not up: damaged; roleserver.consensus.reseed is starting"),
		is("no survivor", func(w world) { w.loseQuorum(); w.kill(1, 2); w.n(3).vitals().Etcd = &pb.EtcdVitals{} },
			"problem quorum  => cluster restore", "problem node n1", "problem node n2", "problem etcd n3: its etcd runs, but is stalled"),
		is("members that cannot reach each other", func(w world) { w.loseQuorum() }, "problem quorum : etcd has no quorum => rediscover"),
		is("the newest list of members counts", func(w world) {
			w.loseQuorum()
			w.kill(1, 2, 3)
			w.Nodes = append(w.Nodes, sound(5).n(5))
			w.n(5).vitals().PodNetwork = false
			w.n(5).Record = nil
			w.n(5).Reply.Status.Backends.Position = &pb.Position{Epoch: 1, Revision: 9}
			w.n(4).Reply.Status.Backends = &pb.Backends{Position: &pb.Position{Epoch: 2}, Members: []*pb.Backend{{NodeId: "id-n2", Curator: true}}}
		}, "problem quorum : etcd has no quorum: it needs 1 of its 1 => bring back n2;", "problem node n1", "problem node n2", "problem node n3"),
		is("nothing answers", func(w world) { w.loseQuorum(); w.kill(1, 2, 3, 4) },
			"problem quorum : no curator is available", "problem node n1", "problem node n2", "problem node n3", "problem node n4"),
	)
}

func TestStorage(t *testing.T) {
	stall := func(d time.Duration) func(world) {
		return func(w world) {
			w.n(2).etcd().LastStall = &pb.EtcdVitals_Stall{Length: durationpb.New(10 * time.Second), Ended: ago(d)}
		}
	}
	play(t,
		is("full of data", func(w world) {
			w.alarm(2, "NOSPACE")
			w.n(2).etcd().SizeBytes, w.n(2).etcd().UsedBytes = 100<<20, 99<<20
		},
			"problem etcd n2: etcd refuses writes, since this member is full (NOSPACE): it takes 100 MiB of a quota of 100 MiB, and 99 MiB => etcd.quota"),
		is("the alarm of a former member", func(w world) { w.alarm(9, "NOSPACE") }, "problem etcd : etcd refuses writes => cluster repair"),
		is("corruption", func(w world) { w.alarm(3, "CORRUPT"); w.alarm(0, "CORRUPT") },
			"problem etcd n3: etcd refuses writes, since this member's data differs", "problem etcd : etcd refuses writes => cluster recover"),
		is("larger than its partition allows", func(w world) { w.n(1).etcd().MaxQuotaBytes = 15 << 20 }, "problem etcd n1: its etcd takes 20 MiB, which is 5 MiB more => larger disk"),
		is("nearly full of data", func(w world) { w.n(1).etcd().UsedBytes = 80 << 20 }, "problem etcd n1: its etcd is nearly full => etcd.quota"),
		is("nearly full of holes", func(w world) { w.n(1).etcd().SizeBytes = 90 << 20 }, "problem etcd n1: its etcd is nearly full => cluster repair"),
		is("well filled", func(w world) { w.n(1).etcd().SizeBytes, w.n(1).etcd().UsedBytes = 89<<20, 79<<20 }),

		is("a slow disk", func(w world) { w.sync(2*time.Minute, 100, 128, 256) }, "problem disk n2: its disk is too slow for etcd: half of the syncs of the last 2m0s took over 128ms"),
		is("a disk that halts", func(w world) { w.sync(time.Minute, 100, 2, 1024) }, "problem disk n2: its disk is too slow for etcd: a tenth"),
		is("a busy shared disk", func(w world) { w.sync(2*time.Minute, 100, 64, 256) }),
		is("a slow first minute", func(w world) { w.sync(40*time.Second, 100, 512, 2048) }),
		is("one slow sync on an idle member", func(w world) { w.sync(2*time.Minute, 1, 512, 512) }),
		is("a stall that is over", stall(time.Minute), "notice etcd n2: its etcd stalled for 10s, until 1m0s ago"),
		is("a stall long ago", stall(time.Hour)),

		is("little space", func(w world) { w.n(4).vitals().Disks[1].AvailableBytes = 900 << 20 }, "problem disk n4: /var has 900 MiB left of 1024.0 GiB"),
		is("a small disk", func(w world) {
			w.n(4).vitals().Disks[0] = &pb.DiskVitals{SizeBytes: 1 << 30, AvailableBytes: 300 << 20}
		}),
		is("no room to defragment", func(w world) { w.n(1).etcd().UsedBytes, w.n(1).etcd().QuotaBytes = 8<<30, 16<<30 }, "problem disk n1: /state has 7.0 GiB left of 8.0 GiB, too little"),
		is("few inodes", func(w world) { w.n(4).vitals().Disks[1].FreeInodes = 19 }, "problem disk n4: /var has 19 inodes left"),
		is("read-only", func(w world) { w.n(4).vitals().Disks[0].ReadOnly = true }, "problem disk n4: /state has failed: it is read-only => dmesg n4"),
	)
}

func TestSkew(t *testing.T) {
	certificate := func(issued, expires time.Duration) func(world) {
		return func(w world) {
			w.n(4).vitals().Certificates = append(w.n(4).vitals().Certificates, &pb.CertificateVitals{Name: "proxy", Issued: ago(-issued), Expires: ago(-expires)})
		}
	}
	play(t,
		is("a clock ahead", func(w world) { w.skew(3*time.Second, 4) }, "problem clock n4: its clock is 3s ahead of the cluster's"),
		is("a clock years behind", func(w world) { w.skew(-1e5*time.Hour, 1) }, "problem clock n1: its clock is 100000h0m0s behind"),
		is("a tie, which the caller breaks", func(w world) { w.skew(time.Hour, 1, 2) }, "problem clock n1", "problem clock n2"),
		is("a majority against the caller", func(w world) { w.skew(time.Minute, 1, 2, 3) }, "problem clock n4: its clock is 1m0s behind"),
		is("the caller a little off", func(w world) { w.skew(time.Minute, 1, 2, 3, 4) }),
		is("the caller far off", func(w world) { w.skew(time.Hour, 1, 2, 3, 4) }, "problem clock : the cluster's clocks are 1h0m0s ahead of this computer's"),

		is("a certificate due for renewal", certificate(-70*time.Second, 50*time.Second)),
		is("a certificate that never expires", func(w world) {
			w.n(4).vitals().Certificates = []*pb.CertificateVitals{{Issued: ago(0), Expires: timestamppb.New(time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC))}}
		}),
		is("an overdue certificate", certificate(-95*time.Second, 25*time.Second), "problem certificate n4: its proxy certificate has not been renewed, and expires in 25s"),
		is("expired certificates", func(w world) { certificate(-time.Hour, -time.Minute)(w); certificate(-time.Hour, time.Second)(w) },
			"problem certificate n4: its proxy certificate expired 1m0s ago; 1 more"),

		is("another version", func(w world) { w.n(2).status().Version = "v2" }, "problem version n2: it runs version v2, and 3 of the nodes run v1"),
	)
}

func TestServices(t *testing.T) {
	const loops = "problem service n4: roleserver.worker.kubelet keeps failing, and has been restarted 4 times: boom => node logs n4 roleserver.worker.kubelet"
	play(t,
		is("a service that fails at once", func(w world) { w.fail(4, kubeletPath, "backoff", 16, 11, 6, 1) }, loops),
		is("a service that fails every minute", func(w world) { w.fail(4, kubeletPath, healthy, 230, 170, 110, 50) }, loops),
		is("a loop that has ended", func(w world) { w.fail(4, kubeletPath, healthy, 310, 250, 190, 130) }),
		is("retries at boot", func(w world) { w.fail(4, kubeletPath, healthy, 1.7, 1.6, 1.4, 1) }),
		is("a few failures", func(w world) { w.fail(4, kubeletPath, "backoff", 3, 2, 1) }),
		is("a failure a day", func(w world) { w.fail(4, kubeletPath, "backoff", 3e5, 2e5, 1e5, 1) }),
		is("a service that does not come back", func(w world) { s := w.n(4).service(kubeletPath); s.State, s.Note = starting, "not ready" },
			"problem service n4: for 1h0m0s, roleserver.worker.kubelet is starting (not ready)"),
		is("a process that hangs", func(w world) {
			s := w.n(4).service(kubeletPath)
			s.State, s.Note, s.Since = "unready", "no answer", ago(time.Second)
		},
			"problem service n4: for 1s, roleserver.worker.kubelet is unready (no answer)"),
		is("a Node that is not Ready", func(w world) { w.Kubernetes.NotReady = map[string]string{"n4": "PLEG is not healthy", "gone": ""} },
			"problem kubernetes n4: its Node is not Ready: PLEG is not healthy => describe node n4"),
		is("the Node of a dead worker", func(w world) { w.kill(4); w.Kubernetes.NotReady = map[string]string{"n4": ""} }, "problem node n4"),
		is("a crash of the node process", func(w world) { w.n(4).vitals().Crashed = ago(time.Minute) }, "notice service n4: the node process crashed 1m0s ago => --previous"),

		is("a role that does not start", func(w world) {
			w.n(4).status().Running, w.n(4).service("roleserver.worker").State = nil, starting
			w.fail(4, kubeletPath, "backoff", 1)
		}, "problem role n4: it has the role KubernetesWorker, but does not run it: roleserver.worker.kubelet is backoff (boom) => node logs n4 roleserver.worker"),
		is("a role that does not stop", func(w world) { w.n(4).Record.Roles = nil }, "problem role n4: KubernetesWorker was removed, but still runs"),
		is("a worker with no controller", func(w world) {
			for _, n := range w.Nodes {
				n.Record.Roles.KubernetesController, n.status().Running.KubernetesController = nil, nil
			}
			w.n(4).status().Running = nil
		}, "problem role n4 => add role cm,kc"),
	)
}

func TestPodNetwork(t *testing.T) {
	play(t,
		is("one node", func(w world) { w.cut(pb.Reach_REACH_NOTHING, 3, 1, 2, 4) }, "problem pod network n3: no pod traffic passes between it and n1, n2, n4 => 7838"),
		is("one pair", func(w world) { w.cut(pb.Reach_REACH_NOTHING, 4, 2) }, "problem pod network n2: no pod traffic passes between it and n4"),
		is("large packets", func(w world) { w.cut(pb.Reach_REACH_SMALL_PACKETS, 4, 1, 2, 3) }, "problem pod network n4: full-sized packets are lost => mtu"),
		is("no link", func(w world) {
			w.cut(pb.Reach_REACH_NOTHING, 4, 1, 2, 3)
			w.n(4).Reaches, w.n(4).ProbeError = nil, "no link"
		},
			"problem pod network n4: it could not probe the pod network: no link"),
		is("another pod network", func(w world) {
			w.cut(pb.Reach_REACH_NOTHING, 4, 1)
			for _, n := range w.Nodes {
				n.vitals().PodNetwork = false
			}
		}),
	)
}

func TestProbesCoverSmallClustersAndStayLinear(t *testing.T) {
	for count := 1; count <= 7; count++ {
		w := sound(count)
		l := w.links()
		for _, n := range w.Nodes {
			if len(l[n]) != count-1 {
				t.Errorf("of %d nodes, %s is tested against %d", count, n.Name, len(l[n]))
			}
		}
	}
	w, probes := sound(5000), 0
	w.probe(func(from, to *Node) pb.Reach {
		if probes++; from == w.n(1234) || to == w.n(1234) {
			return pb.Reach_REACH_NOTHING
		}
		return pb.Reach_REACH_EVERYTHING
	})
	if got := judge(w.Survey); probes != fanOut*5000 || len(got) != 1 || got[0].Node != "n1234" {
		t.Errorf("%d probes found %v", probes, got)
	}
}

func TestSlowCallsAreNotSkew(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	delay := func() time.Duration { return time.Duration(random.Int64N(int64(10 * time.Second))) }
	for range 1000 {
		w, callerAhead := sound(1+random.IntN(6)), delay()*10
		for _, n := range w.Nodes {
			inside := delay()
			n.vitals().Asked = ago(inside)
			n.Asked, n.Answered = now().Add(callerAhead-inside-delay()), now().Add(callerAhead+delay())
		}
		if got := judgeClocks(w.Survey); got != nil {
			t.Fatalf("clocks that agree gave %v", got)
		}
	}
}
