package health

import (
	"fmt"
	"slices"

	pb "metropolis.local/proto/metropolis/v1"
)

// createdAnnotation is on a PersistentVolume whose file has been made.
const createdAnnotation = "volumes.metropolis.local/created"

// judgeVolumes reports each fault once, though every controller repeats those that it knows of.
func judgeVolumes(s *Survey) (findings []Finding) {
	for _, n := range s.answered() {
		for _, fault := range n.vitals().GetVolumeFaults() {
			if f := judgeVolume(n, fault); !slices.Contains(findings, f) {
				findings = append(findings, f)
			}
		}
	}
	return findings
}

func judgeVolume(n *Node, fault *pb.VolumeFault) Finding {
	name, volume := fault.GetName(), "the volume "+fault.GetName()
	if fault.GetClaim() != "" {
		volume += ", of the claim " + fault.GetClaim() + ","
	}
	f := Finding{Severity: Problem, Check: "volume", Node: n.Name}
	switch fault.GetKind() {
	case pb.VolumeFault_KIND_MISSING:
		f.Cause = volume + " has lost its data, so no pod can use it"
		f.Next = fmt.Sprintf("to start again with a blank one, `metroctl kubectl annotate pv %s %s-`; or `metroctl volume delete %[1]s`", name, createdAnnotation)
	case pb.VolumeFault_KIND_ORPHANED:
		f.Cause = volume + " still has its data, but no PersistentVolume"
		f.Next = fmt.Sprintf("`metroctl volume adopt %s`, or `metroctl volume delete %[1]s`", name)
	case pb.VolumeFault_KIND_STRANDED:
		f.Node, f.Cause = fault.GetNode(), volume+" is on a node that is no worker, so no pod can use it"
		f.Next = fmt.Sprintf("`metroctl node add role kw %s`, or `metroctl volume delete %s`", fault.GetNode(), name)
	default:
		f.Node, f.Cause = "", volume+" is on a node that has left the cluster, so no pod can use it"
		f.Next = fmt.Sprintf("`metroctl volume delete %s`, and make the claim again", name)
	}
	return f
}
