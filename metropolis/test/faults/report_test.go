package faults

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"metropolis.local/metropolis/test/internal/history"
)

// report ends the traffic and judges its history. If the run has failed, it keeps the evidence.
func (r *run) report(rounds int) {
	tr := r.traffic
	tr.stop()
	var page bytes.Buffer
	if err := errors.Join(history.Linearizable(tr.calls, &page), history.InOrder(tr.sightings, tr.calls)); err != nil {
		r.t.Error(err)
	}
	answered, faults := 0, 0
	for _, call := range tr.calls {
		if !call.Failed {
			answered++
		}
	}
	for _, count := range r.injected {
		faults += count
	}
	if answered == 0 || len(tr.configMaps) == 0 || len(tr.listed) == 0 {
		r.t.Error("some of the traffic never got through, so the run shows nothing")
	}
	r.t.Logf("seed %d: %d faults in %d rounds, the slowest of which settled in %.1f s: %v", *seed, faults, rounds, r.slowest.Seconds(), r.injected)
	r.t.Logf("%d calls to curators were answered, and %d writes to Kubernetes; %d watches sent %d responses; %d nodes enrolled",
		answered, len(tr.configMaps), tr.streams, len(tr.sightings), len(tr.listed))
	if !r.t.Failed() {
		return
	}
	r.t.Logf("To repeat this schedule: make faults SEED=%d MINUTES=0 ARGS='-rounds %d -faults %d -opening %q'", *seed, rounds, *perRound, *opening)
	if *evidence != "" {
		r.keepEvidence(filepath.Join(*evidence, fmt.Sprint("seed-", *seed)), page.Bytes())
	}
}

func (r *run) keepEvidence(dir string, page []byte) {
	record, err := json.Marshal(map[string]any{"seed": *seed, "began": r.began, "calls": r.traffic.calls, "sightings": r.traffic.sightings})
	r.must(err)
	files := map[string][]byte{"history.json": record, "history.html": page}
	for _, name := range everyNode() {
		node := r.Node(r.t, name)
		// Each of these is as far as it could be had.
		files[name+".console"], _ = os.ReadFile(node.Disk("console.log"))
		files[name+".console.previous"], _ = os.ReadFile(node.Disk("console.log.previous"))
		for suffix, command := range map[string]string{".log": "node logs", ".tree": "debug tree"} {
			text, _ := r.TryMetroctl(command, name)
			files[name+suffix] = []byte(text)
		}
	}
	r.must(os.RemoveAll(dir))
	r.must(os.MkdirAll(dir, 0o755))
	for name, data := range files {
		if len(data) > 0 {
			r.must(os.WriteFile(filepath.Join(dir, name), data, 0o644))
		}
	}
	r.t.Log("The history and the logs are in", dir)
}
