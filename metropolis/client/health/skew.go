package health

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	maxSkew = 2 * time.Second
	// The caller's clock is kept less well than a server's, and matters only to certificates.
	maxCallerSkew = 5 * time.Minute

	checkNTP = "`metroctl node logs NODE machine` says whether NTP answers; name a server with `metroctl node config set NODE FILE`"
)

// offset bounds how far a clock is ahead of the caller's. A slow call widens it, and so can hide
// skew, but never make any up.
type offset struct{ least, most time.Duration }

func (n *Node) offset() offset {
	return offset{n.vitals().GetAnswered().AsTime().Sub(n.Answered), n.vitals().GetAsked().AsTime().Sub(n.Asked)}
}

// from returns how far o is from other at the least, and in which direction.
func (o offset) from(other offset) (time.Duration, string) {
	if o.least > other.most {
		return o.least - other.most, "ahead of"
	}
	return other.least - o.most, "behind"
}

// judgeClocks compares each node with the median of all. The caller's clock only breaks a tie.
func judgeClocks(s *Survey) (findings []Finding) {
	nodes := s.answered()
	var least, most []time.Duration
	for _, n := range nodes {
		least, most = append(least, n.offset().least), append(most, n.offset().most)
	}
	if len(nodes)%2 == 0 {
		least, most = append(least, 0), append(most, 0)
	}
	slices.Sort(least)
	slices.Sort(most)
	median := offset{least[len(least)/2], most[len(most)/2]}

	for _, n := range nodes {
		if skew, direction := n.offset().from(median); skew >= maxSkew {
			findings = append(findings, n.problem("clock", fmt.Sprintf("its clock is %s %s the cluster's", seconds(skew), direction), checkNTP)...)
		}
	}
	if skew, direction := median.from(offset{}); skew >= maxCallerSkew {
		cause := fmt.Sprintf("the cluster's clocks are %s %s this computer's", seconds(skew), direction)
		findings = append(findings, clusterProblem("clock", cause, "set this computer's; if that is right, `metroctl node logs "+nodes[0].Name+" machine` says whether NTP answers")...)
	}
	return findings
}

// judgeCertificates reports the first to expire of those that have used three quarters of their
// life. Each should have been renewed at half.
func judgeCertificates(n *Node) []Finding {
	// Not the negative of an age: for one that never expires, that would overflow.
	left := func(c *pb.CertificateVitals) time.Duration {
		return c.GetExpires().AsTime().Sub(n.vitals().GetAnswered().AsTime())
	}
	overdue := slices.DeleteFunc(slices.Clone(n.vitals().GetCertificates()), func(c *pb.CertificateVitals) bool {
		return left(c) > max(0, c.GetExpires().AsTime().Sub(c.GetIssued().AsTime())/4)
	})
	if len(overdue) == 0 {
		return nil
	}
	first := slices.MinFunc(overdue, func(a, b *pb.CertificateVitals) int { return a.GetExpires().AsTime().Compare(b.GetExpires().AsTime()) })
	cause := fmt.Sprintf("its %s certificate has not been renewed, and expires in %s", first.GetName(), seconds(left(first)))
	if left(first) <= 0 {
		cause = fmt.Sprintf("its %s certificate expired %s ago", first.GetName(), seconds(-left(first)))
	}
	if len(overdue) > 1 {
		cause += fmt.Sprintf("; %d more are overdue", len(overdue)-1)
	}
	return n.problem("certificate", cause, "renewal needs a curator; `metroctl debug tree NODE` says what holds it up")
}

// judgeVersions reports the nodes that differ from the most common version.
func judgeVersions(s *Survey) []Finding {
	counts := map[string]int{}
	for _, n := range s.answered() {
		counts[n.status().GetVersion()]++
	}
	if len(counts) < 2 {
		return nil
	}
	usual := slices.MaxFunc(slices.Collect(maps.Keys(counts)), func(a, b string) int { return cmp.Or(counts[a]-counts[b], cmp.Compare(a, b)) })
	return s.each(func(n *Node) []Finding {
		if n.status().GetVersion() == usual {
			return nil
		}
		cause := fmt.Sprintf("it runs version %s, and %d of the nodes run %s", n.status().GetVersion(), counts[usual], usual)
		return n.problem("version", cause, "`metroctl cluster update BUNDLE` brings all nodes to one version")
	})
}
