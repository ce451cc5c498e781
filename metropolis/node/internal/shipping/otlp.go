package shipping

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/logs/v1"
	commonv1 "go.opentelemetry.io/proto/otlp/common/v1"
	logsv1 "go.opentelemetry.io/proto/otlp/logs/v1"
	resourcev1 "go.opentelemetry.io/proto/otlp/resource/v1"
	"go.uber.org/zap/zapcore"
	"google.golang.org/protobuf/proto"

	"metropolis.local/pkg/logtree"
)

const (
	otlpPath      = "/v1/logs"
	protobuf      = "application/x-protobuf"
	maxReplyBytes = 64 << 10
)

// otlp speaks OTLP over HTTP, in which each reply confirms its request.
type otlp struct {
	url       string
	transport *http.Transport
	resource  *resourcev1.Resource
}

func newOTLP(address *url.URL, config *tls.Config, route Route) *otlp {
	if !strings.HasSuffix(address.Path, otlpPath) {
		address = address.JoinPath(otlpPath)
	}
	return &otlp{
		url:       address.String(),
		transport: &http.Transport{TLSClientConfig: config},
		resource: &resourcev1.Resource{Attributes: []*commonv1.KeyValue{
			{Key: "service.name", Value: text("metropolis")},
			{Key: "host.name", Value: text(route.Node)},
			{Key: "k8s.cluster.name", Value: text(route.Cluster)},
		}},
	}
}

func (o *otlp) send(ctx context.Context, batch []logtree.Entry) (uint64, error) {
	body, err := proto.Marshal(&collectorv1.ExportLogsServiceRequest{ResourceLogs: []*logsv1.ResourceLogs{{Resource: o.resource, ScopeLogs: scopes(batch)}}})
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, o.url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	request.Header.Set("Content-Type", protobuf)
	// A Client would follow redirects, to hosts that the settings do not name.
	response, err := o.transport.RoundTrip(request)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", o.url, err)
	}
	defer func() { _ = response.Body.Close() }()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	switch code := response.StatusCode; {
	case code == http.StatusRequestEntityTooLarge && len(batch) > 1:
		first, err := o.send(ctx, batch[:len(batch)/2])
		if err != nil {
			return 0, err
		}
		second, err := o.send(ctx, batch[len(batch)/2:])
		return first + second, err
	// The lines themselves are at fault, such as for their age. Any other refusal can be mended, as can a 400
	// from a server that does not speak OTLP.
	case code == http.StatusBadRequest && response.Header.Get("Content-Type") == protobuf, code == http.StatusRequestEntityTooLarge:
		return uint64(len(batch)), nil
	case code/100 != 2:
		return 0, fmt.Errorf("%s says %s", o.url, response.Status)
	}
	var outcome collectorv1.ExportLogsServiceResponse
	_ = proto.Unmarshal(reply, &outcome) // Some collectors reply in JSON, or with nothing.
	return uint64(min(max(0, outcome.GetPartialSuccess().GetRejectedLogRecords()), int64(len(batch)))), err
}

func (*otlp) unconfirmed() bool { return false }

func (*otlp) confirm(context.Context) error { return nil }

func (o *otlp) close() { o.transport.CloseIdleConnections() }

// scopes has one for each run of lines with the same path.
func scopes(batch []logtree.Entry) (all []*logsv1.ScopeLogs) {
	for i, e := range batch {
		if i == 0 || e.Path != batch[i-1].Path {
			all = append(all, &logsv1.ScopeLogs{Scope: &commonv1.InstrumentationScope{Name: logtree.Line(e.Path)}})
		}
		severity := logsv1.SeverityNumber_SEVERITY_NUMBER_DEBUG
		switch {
		case e.Level >= zapcore.ErrorLevel:
			severity = logsv1.SeverityNumber_SEVERITY_NUMBER_ERROR
		case e.Level == zapcore.WarnLevel:
			severity = logsv1.SeverityNumber_SEVERITY_NUMBER_WARN
		case e.Level == zapcore.InfoLevel:
			severity = logsv1.SeverityNumber_SEVERITY_NUMBER_INFO
		}
		scope := all[len(all)-1]
		scope.LogRecords = append(scope.LogRecords, &logsv1.LogRecord{
			TimeUnixNano: uint64(e.Time.UnixNano()), SeverityNumber: severity, SeverityText: e.Level.String(), Body: text(e.Message),
		})
	}
	return all
}

func text(s string) *commonv1.AnyValue {
	return &commonv1.AnyValue{Value: &commonv1.AnyValue_StringValue{StringValue: s}}
}
