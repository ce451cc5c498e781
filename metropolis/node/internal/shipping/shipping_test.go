package shipping

import (
	"bufio"
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/logs/v1"
	"go.uber.org/zap/zapcore"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/node/internal/journal"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// process is one run of the node process.
type process struct {
	*logtree.Tree
	stop func()
}

func start(t *testing.T, dir string, route Route) process {
	logs := logtree.New()
	shipper := &Shipper{Journal: journal.New(logs, dir), File: filepath.Join(dir, "shipped")}
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = supervisor.New(logs).Run(ctx, func(ctx context.Context) error {
			supervisor.Start(ctx, "journal", shipper.Journal.Run)
			supervisor.Start(ctx, "shipping", func(ctx context.Context) error { return shipper.Run(ctx, route) })
			return supervisor.Wait(ctx)
		})
	}()
	p := process{logs, func() { cancel(); <-ended }}
	t.Cleanup(p.stop)
	return p
}

// awaitOwn waits for the shipper, or its supervisor, to log a text.
func (p process) awaitOwn(t *testing.T, text string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for range p.Read(ctx, logtree.Query{Path: "shipping", Text: text, Tail: -1, Follow: true}) {
		return
	}
	t.Fatalf("the shipper never logged %q", text)
}

// until returns the lines that arrive, up to the first that holds a text.
func until(t *testing.T, lines <-chan string, text string) (got []string) {
	t.Helper()
	for deadline := time.After(time.Minute); ; {
		select {
		case line := <-lines:
			if got = append(got, line); strings.Contains(line, text) {
				return got
			}
		case <-deadline:
			t.Fatalf("%q never came, after %.200q", text, got)
		}
	}
}

func holding(lines []string, text string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return !strings.Contains(line, text) })
}

// rsyslog is Debian's, with its default limits. It prints each message in parts, as it has parsed it.
type rsyslog struct {
	route  Route
	config string
	lines  chan string
}

func newRsyslog(t *testing.T) *rsyslog {
	server := httptest.NewTLSServer(nil) // for its certificate, and a free port
	server.Close()
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	check(t, err)
	dir, certificate := t.TempDir(), identity.CertificatePEM(server.Certificate().Raw)
	for name, content := range map[string][]byte{"cert.pem": certificate, "key.pem": identity.PrivateKeyPEM(key), "conf": fmt.Appendf(nil, `
global(DefaultNetstreamDriverCAFile="%[1]s/cert.pem" DefaultNetstreamDriverCertFile="%[1]s/cert.pem" DefaultNetstreamDriverKeyFile="%[1]s/key.pem")
module(load="imtcp" StreamDriver.Name="gtls" StreamDriver.Mode="1" StreamDriver.AuthMode="anon")
input(type="imtcp" address="127.0.0.1" port="%[2]s")
template(name="parts" type="string" string="%%hostname%%|%%app-name%%|%%syslogfacility%%|%%syslogseverity-text%%|%%msg%%\n")
action(type="omfile" file="/dev/stdout" template="parts")
`, dir, port)} {
		check(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	return &rsyslog{
		route:  Route{URL: "tls://127.0.0.1:" + port, CA: string(certificate), Node: "node-1"},
		config: filepath.Join(dir, "conf"), lines: make(chan string, 10_000),
	}
}

func (r *rsyslog) start(t *testing.T) *os.Process {
	usr, err := filepath.Abs("../../../../out/tools/rsyslog/usr")
	check(t, err)
	libraries := usr + "/lib/x86_64-linux-gnu"
	cmd := exec.CommandContext(t.Context(), usr+"/sbin/rsyslogd", "-n", "-iNONE", "-M", libraries+"/rsyslog", "-f", r.config)
	cmd.Env, cmd.Stderr = []string{"LD_LIBRARY_PATH=" + libraries}, t.Output()
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	if err := cmd.Start(); err != nil {
		t.Fatalf("%v: run `make out/tools/rsyslog`", err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	go func() {
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			r.lines <- lines.Text()
		}
	}()
	return cmd.Process
}

func TestRsyslogGetsEveryLineAndNoForgedOne(t *testing.T) {
	t.Parallel()
	dir, r := t.TempDir(), newRsyslog(t)
	p := start(t, dir, r.route)
	p.Logger("a").Warn("while it is away")
	p.awaitOwn(t, "connection refused")
	p.stop()

	collector := r.start(t)
	p = start(t, dir, r.route)
	const forgery = "<13>1 - forger app - - - x"
	p.Logger(journal.AuditPath).Info("one\n" + forgery)
	for length := 7900; length < logtree.MaxLine; length++ {
		p.Logger("a").Info(strings.Repeat("x", length) + forgery)
	}
	p.Logger("a").Info("last of the long")
	got := until(t, r.lines, "last of the long")
	for _, want := range []string{"node-1|metropolis|3|warning|a: while it is away", `node-1|metropolis|13|info|` + journal.AuditPath + `: one\n` + forgery} {
		if !slices.Contains(got, want) {
			t.Errorf("%q did not arrive", want)
		}
	}
	if forged := slices.DeleteFunc(got, func(line string) bool {
		return strings.HasPrefix(line, "node-1|") || strings.Contains(line, "|rsyslogd")
	}); len(forged) > 0 {
		t.Errorf("it has taken these for entries: %.200q", forged)
	}

	// The kernel takes this line, and the collector dies without having read it.
	check(t, collector.Signal(syscall.SIGSTOP))
	p.Logger("a").Info("in flight")
	check(t, collector.Kill())
	_, _ = collector.Wait()
	r.start(t)
	until(t, r.lines, "in flight")
}

func TestRsyslogConfirms(t *testing.T) {
	t.Parallel()
	dir, r := t.TempDir(), newRsyslog(t)
	r.start(t)
	p := start(t, dir, r.route)
	// The line after a full round goes only once that is confirmed.
	p.Logger("a").Info("only once")
	for i := range 2 * confirmLines {
		p.Logger("a").Info(fmt.Sprint("line ", i, "."))
	}
	until(t, r.lines, fmt.Sprint("line ", 2*confirmLines-1, "."))
	p.stop()
	start(t, dir, r.route).Logger("a").Info("next boot")
	if again := holding(until(t, r.lines, "next boot"), "only once"); len(again) > 0 {
		t.Errorf("these came twice: %q", again)
	}
}

func TestAStrangerGetsNothing(t *testing.T) {
	t.Parallel()
	server := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("it got a request") }))
	defer server.Close()
	for _, url := range []string{server.URL, strings.Replace(server.URL, "https", "tls", 1)} {
		p := start(t, t.TempDir(), Route{URL: url})
		p.awaitOwn(t, "unknown authority")
		p.stop()
	}
}

func TestALimitOnTheRateRepeatsNoLine(t *testing.T) {
	t.Parallel()
	var requests atomic.Int32
	bodies := make(chan string, 100)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); requests.Add(1)%2 == 0 {
			w.WriteHeader(http.StatusTooManyRequests)
		} else {
			bodies <- string(body)
		}
	}))
	defer server.Close()
	p := start(t, t.TempDir(), Route{URL: server.URL})
	defer p.stop()
	for range 3 * batchLines {
		p.Logger("a").Info("<line>")
	}
	p.Logger("a").Info("<end>")
	if got := strings.Count(strings.Join(until(t, bodies, "<end>"), ""), "<line>"); got != 3*batchLines {
		t.Errorf("%d lines arrived", got)
	}
}

func TestOTLPWaitsOutRefusalsAndCountsLosses(t *testing.T) {
	t.Parallel()
	var away atomic.Bool
	lines := make(chan string, 10_000)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var request collectorv1.ExportLogsServiceRequest
		switch {
		case r.URL.Path != "/otlp/v1/logs" || proto.Unmarshal(body, &request) != nil:
			t.Errorf("a bad request for %s", r.URL)
		case away.Load():
			http.Error(w, "this is no collector", http.StatusBadRequest)
		case len(body) > 2000:
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		default:
			logs := request.GetResourceLogs()[0]
			for _, scope := range logs.GetScopeLogs() {
				for _, record := range scope.GetLogRecords() {
					lines <- fmt.Sprintln(logs.GetResource().GetAttributes()[1].GetValue().GetStringValue(), scope.GetScope().GetName(), int(record.GetSeverityNumber()), record.GetBody().GetStringValue())
				}
			}
		}
	}))
	defer server.Close()
	away.Store(true)
	p := start(t, t.TempDir(), Route{URL: server.URL + "/otlp", CA: string(identity.CertificatePEM(server.Certificate().Raw)), Node: "node-1"})
	defer p.stop()
	p.awaitOwn(t, "400 Bad Request")
	var want []string
	p.Logger("a").Info(strings.Repeat("too large ", 300))
	for i := range 2 * confirmLines {
		p.Logger("a").Log(zapcore.ErrorLevel, fmt.Sprint(i))
		want = append(want, fmt.Sprintln("node-1 a 17", i))
	}
	away.Store(false)
	if got := holding(until(t, lines, "has a gap lines=1\n"), "node-1 a "); !slices.Equal(got, want) {
		t.Errorf("%d lines arrived, of %d: %.300q", len(got), len(want), fmt.Sprint(got))
	}
}
