package curator

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"metropolis.local/metropolis/internal/metrics"
	"metropolis.local/pkg/supervisor"
)

type pages func(metrics.Page)

func (pages) Describe(chan<- *prometheus.Desc)        {}
func (p pages) Collect(page chan<- prometheus.Metric) { p(page) }

// scrape returns what the node's curator offers, in Prometheus' text format.
func (n *node) scrape() string {
	registry := prometheus.NewRegistry()
	registry.MustRegister(pages(func(page metrics.Page) {
		for _, source := range supervisor.Offers[metrics.Source](n.tree) {
			source(n.c.ctx, page)
		}
	}))
	var text strings.Builder
	for _, family := range must(registry.Gather()) {
		must(expfmt.MetricFamilyToText(&text, family))
	}
	return text.String()
}

func TestMetrics(t *testing.T) {
	c := newCluster(t)
	second := c.addMember("second")
	if _, err := c.nodes("(("); err == nil {
		t.Fatal("a malformed filter was accepted")
	}
	for _, sample := range []string{
		"metropolis_curator_quorum 1",
		"metropolis_curator_leader 1",
		`metropolis_curator_member_alive{node="second"} 1`,
		`metropolis_curator_nodes{state="UP"} 2`,
		`metropolis_curator_nodes{state="NEW"} 0`,
		`metropolis_curator_calls_total{code="InvalidArgument",method="metropolis.v1.Management/GetNodes"} 1`,
	} {
		await(t, "the curator shows "+sample, func() bool { return strings.Contains(c.first.scrape(), sample) })
	}
	second.stop()
	await(t, "the curator says nothing of the others", func() bool {
		page := c.first.scrape()
		return strings.Contains(page, "metropolis_curator_quorum 0") && !strings.Contains(page, "node=")
	})
}
