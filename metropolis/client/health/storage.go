package health

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// stateDir is the file system that holds etcd.
	stateDir = "/state"

	// A disk is judged on a minute of syncs or more, so that a boot's burst cannot count against it.
	minSyncSpan = time.Minute
	minSyncs    = 10
	// etcd's leader sends a heartbeat every 100 ms, and is deposed after a second without one.
	slowMedian = 128 * time.Millisecond
	slowTenth  = 512 * time.Millisecond

	// lowSpace is twice what the kubelet evicts pods at. A small disk is low at a quarter of its size.
	lowSpace = 1 << 30
)

// judgeSpace reports etcd's alarms, and members near its quota. Every member repeats every alarm.
func judgeSpace(s *Survey) (findings []Finding) {
	members := where(s.Nodes, func(n *Node) bool { return n.etcd().GetAnswers() })
	var alarms []*pb.EtcdVitals_Alarm
	for _, n := range members {
		alarms = append(alarms, n.etcd().GetAlarms()...)
	}
	for _, alarm := range alarms {
		for _, f := range judgeAlarm(s, alarm) {
			if !slices.Contains(findings, f) {
				findings = append(findings, f)
			}
		}
	}
	for _, n := range members {
		if e := n.etcd(); e.GetMaxQuotaBytes() != 0 && e.GetQuotaBytes() > e.GetMaxQuotaBytes() && e.GetSizeBytes() > e.GetMaxQuotaBytes() {
			cause := fmt.Sprintf("its etcd takes %s, which is %s more than its state partition has room to recover",
				size(e.GetSizeBytes()), size(e.GetSizeBytes()-e.GetMaxQuotaBytes()))
			findings = append(findings, n.problem("etcd", cause, "delete objects and run `metroctl cluster repair`, or move its control roles to a larger disk")...)
		}
	}
	if slices.ContainsFunc(alarms, func(a *pb.EtcdVitals_Alarm) bool { return a.GetKind() == "NOSPACE" }) {
		return findings
	}
	for _, n := range members {
		if e := n.etcd(); e.GetUsedBytes() >= e.GetQuotaBytes()/10*8 || e.GetSizeBytes() >= e.GetQuotaBytes()/10*9 {
			findings = append(findings, n.problem("etcd", "its etcd is nearly full: "+usage(e), makeRoom(e))...)
		}
	}
	return findings
}

func judgeAlarm(s *Survey, alarm *pb.EtcdVitals_Alarm) []Finding {
	n := &Node{} // The member may have left since, or etcd may not know which it is.
	if i := slices.IndexFunc(s.Nodes, func(n *Node) bool {
		return n.record().GetSeat() != nil && n.record().GetSeat().GetMemberId() == alarm.GetMemberId()
	}); i >= 0 {
		n = s.Nodes[i]
	}
	switch {
	case alarm.GetKind() == "NOSPACE" && n.etcd().GetAnswers():
		return n.problem("etcd", "etcd refuses writes, since this member is full (NOSPACE): "+usage(n.etcd()), makeRoom(n.etcd()))
	case alarm.GetKind() == "NOSPACE":
		return n.problem("etcd", "etcd refuses writes, since a member was full (NOSPACE)", "`metroctl cluster repair`")
	}
	if n.Name == "" {
		return clusterProblem("etcd", "etcd refuses writes, since its members' data differ ("+alarm.GetKind()+")", "choose the member to keep, and `metroctl cluster recover NAME`")
	}
	return n.problem("etcd", "etcd refuses writes, since this member's data differs from the others' ("+alarm.GetKind()+")",
		"it should replace its data by itself: follow that with `metroctl node logs NODE roleserver.consensus`")
}

func usage(e *pb.EtcdVitals) string {
	return fmt.Sprintf("it takes %s of a quota of %s, and %s of that is data", size(e.GetSizeBytes()), size(e.GetQuotaBytes()), size(e.GetUsedBytes()))
}

func makeRoom(e *pb.EtcdVitals) string {
	if e.GetUsedBytes() >= e.GetQuotaBytes()/10*8 {
		return "`metroctl cluster repair`, which raises etcd.quota if it frees too little; then find what grew"
	}
	return "`metroctl cluster repair`"
}

func judgeSyncs(n *Node) []Finding {
	syncs := n.etcd().GetSyncs()
	share, bound := "half", syncs.GetMedian().AsDuration()
	if bound < slowMedian {
		share, bound = "a tenth", syncs.GetSlowestTenth().AsDuration()
		if bound < slowTenth {
			return nil
		}
	}
	if syncs.GetSpan().AsDuration() < minSyncSpan || syncs.GetCount() < minSyncs {
		return nil
	}
	cause := fmt.Sprintf("its disk is too slow for etcd: %s of the syncs of the last %s took over %s", share, seconds(syncs.GetSpan().AsDuration()), bound)
	return n.problem("disk", cause, "look for errors in `metroctl debug dmesg NODE`; or give its roles to a node with a faster disk, then `metroctl node remove role cm,kc NODE`")
}

func judgeDisks(n *Node) (findings []Finding) {
	for _, d := range n.vitals().GetDisks() {
		next := "delete volumes or move pods; see `metroctl kubectl describe node NODE`"
		var toCopy uint64
		if d.GetPath() == stateDir {
			next, toCopy = "`metroctl cluster repair` shrinks etcd; if that is not enough, the node needs a larger disk", uint64(n.etcd().GetUsedBytes())
		}
		left := fmt.Sprintf("%s has %s left of %s", d.GetPath(), size(d.GetAvailableBytes()), size(d.GetSizeBytes()))
		var cause string
		switch {
		case d.GetError() != "" || d.GetReadOnly():
			cause, next = d.GetPath()+" has failed: "+cmp.Or(d.GetError(), "it is read-only"), "`metroctl debug dmesg NODE`"
		case d.GetAvailableBytes() < min(lowSpace, d.GetSizeBytes()/4):
			cause = left
		case d.GetAvailableBytes() < toCopy:
			cause = left + ", too little for a copy of etcd's " + size(toCopy)
		case d.GetFreeInodes() < d.GetInodes()/50:
			cause = fmt.Sprintf("%s has %d inodes left of %d", d.GetPath(), d.GetFreeInodes(), d.GetInodes())
		default:
			continue
		}
		findings = append(findings, n.problem("disk", cause, next)...)
	}
	return findings
}

func noticeStall(n *Node) []Finding {
	stall := n.etcd().GetLastStall()
	ago := n.age(stall.GetEnded().AsTime())
	if stall == nil || ago > noticeTime {
		return nil
	}
	return n.notice("etcd", fmt.Sprintf("its etcd stalled for %s, until %s ago", seconds(stall.GetLength().AsDuration()), seconds(ago)), etcdLogs)
}
