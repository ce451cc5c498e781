package metrics

import (
	"context"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	model "github.com/prometheus/client_model/go"
	"google.golang.org/protobuf/proto"

	"metropolis.local/pkg/supervisor"
)

// Source writes a service's own metrics. It is called once for each scrape, and must return when ctx ends.
type Source func(ctx context.Context, page Page)

// Offer adds source to /metrics for as long as this run of the calling service lasts.
func Offer(ctx context.Context, source Source) { supervisor.Offer(ctx, source) }

// Page takes the samples of one scrape. A sample's labels are names and values in turn.
type Page chan<- prometheus.Metric

// Gauge writes a value that can rise and fall.
func (p Page) Gauge(name, help string, value float64, labels ...string) {
	p.write(prometheus.GaugeValue, name, help, value, labels)
}

// Counter writes a value that only rises, until its service starts anew.
func (p Page) Counter(name, help string, value float64, labels ...string) {
	p.write(prometheus.CounterValue, name, help, value, labels)
}

// Flag writes a gauge that is 1 or 0.
func (p Page) Flag(name, help string, set bool, labels ...string) {
	value := 0.0
	if set {
		value = 1
	}
	p.Gauge(name, help, value, labels...)
}

func (p Page) write(kind prometheus.ValueType, name, help string, value float64, labels []string) {
	pairs := prometheus.Labels{}
	for i := 0; i < len(labels); i += 2 {
		pairs[labels[i]] = labels[i+1]
	}
	description := prometheus.NewDesc(name, help, nil, pairs)
	sample, err := prometheus.NewConstMetric(description, kind, value)
	if err != nil {
		sample = prometheus.NewInvalidMetric(description, err)
	}
	p <- sample
}

// collector describes nothing in advance, since what a node runs changes.
type collector func(Page)

func (collector) Describe(chan<- *prometheus.Desc)           {}
func (c collector) Collect(samples chan<- prometheus.Metric) { c(samples) }

// FromLibraries is the metrics with this prefix that libraries keep in Prometheus' global registry.
func FromLibraries(prefix string) Source {
	return func(_ context.Context, page Page) {
		families, _ := prometheus.DefaultGatherer.Gather() // It returns all that it could gather.
		for _, family := range families {
			if strings.HasPrefix(family.GetName(), prefix) {
				for _, metric := range family.GetMetric() {
					page <- gathered{prometheus.NewDesc(family.GetName(), family.GetHelp(), nil, nil), metric}
				}
			}
		}
	}
}

type gathered struct {
	description *prometheus.Desc
	metric      *model.Metric
}

func (g gathered) Desc() *prometheus.Desc { return g.description }

func (g gathered) Write(to *model.Metric) error {
	proto.Merge(to, g.metric)
	return nil
}
