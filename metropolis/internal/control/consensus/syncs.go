package consensus

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	syncMetric = "etcd_disk_wal_fsync_duration_seconds"
	// etcd counts from its start. Samples of that count give the latency of the last syncSpan.
	syncInterval = 20 * time.Second
	syncSpan     = 2 * time.Minute
)

// histogram counts syncs: all of them, and for each bound those that took longer.
type histogram struct {
	total  uint64
	slower map[time.Duration]uint64
}

// readSyncs fetches the member's histogram from the metrics on its client socket.
func readSyncs(ctx context.Context, endpoint string) (histogram, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/metrics", nil)
	if err != nil {
		return histogram{}, err
	}
	transport := socketTransport(strings.TrimPrefix(endpoint, "unix://"))
	transport.DisableCompression = true
	response, err := transport.RoundTrip(request)
	if err != nil {
		return histogram{}, err
	}
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	if err != nil {
		return histogram{}, fmt.Errorf("read etcd's metrics: %w", err)
	}
	metrics := families[syncMetric].GetMetric()
	if len(metrics) == 0 {
		return histogram{}, errors.New("etcd's metrics lack " + syncMetric)
	}
	h := histogram{total: metrics[0].GetHistogram().GetSampleCount(), slower: map[time.Duration]uint64{}}
	for _, bucket := range metrics[0].GetHistogram().GetBucket() {
		if bound := bucket.GetUpperBound(); !math.IsInf(bound, 1) {
			h.slower[time.Duration(math.Round(bound*float64(time.Second)))] = h.total - bucket.GetCumulativeCount()
		}
	}
	return h, nil
}

// syncWindow holds the samples of the last syncSpan, oldest first.
type syncWindow []syncSample

type syncSample struct {
	histogram
	taken time.Time
}

func (w syncWindow) due() bool { return len(w) == 0 || time.Since(w[len(w)-1].taken) >= syncInterval }

// add takes in a sample, and describes the syncs since the oldest.
func (w *syncWindow) add(latest histogram) *pb.EtcdVitals_Syncs {
	if n := len(*w); n > 0 && latest.total < (*w)[n-1].total {
		*w = nil // etcd has restarted.
	}
	*w = append(*w, syncSample{latest, time.Now()})
	for time.Since((*w)[0].taken) > syncSpan {
		*w = (*w)[1:]
	}
	oldest := (*w)[0]
	count := latest.total - oldest.total
	// exceeded returns the greatest bound that at least one in n of the syncs went over.
	exceeded := func(n uint64) *durationpb.Duration {
		var greatest time.Duration
		for bound, slower := range latest.slower {
			if before := oldest.slower[bound]; slower > before && (slower-before)*n >= count {
				greatest = max(greatest, bound)
			}
		}
		return durationpb.New(greatest)
	}
	return &pb.EtcdVitals_Syncs{Span: durationpb.New(time.Since(oldest.taken)), Count: count, Median: exceeded(2), SlowestTenth: exceeded(10)}
}
