package health

import "fmt"

func judgeVolumes(n *Node) (findings []Finding) {
	for _, volume := range n.vitals().GetMissingVolumes() {
		cause := "the data of the volume " + volume.GetName() + " is missing"
		if volume.GetClaim() != "" {
			cause += ", so no pod of the claim " + volume.GetClaim() + " can start"
		}
		findings = append(findings, n.problem("volume", cause, fmt.Sprintf(
			"to start again with a blank volume, `metroctl kubectl annotate pv %s volumes.metropolis.local/created-`", volume.GetName()))...)
	}
	return findings
}
