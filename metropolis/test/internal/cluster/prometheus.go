package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
)

// Promtool runs a promtool command that must succeed.
func Promtool(t *testing.T, args ...string) {
	t.Helper()
	if output, err := exec.Command(filepath.Join(findOutput(t), "tools/promtool"), args...).CombinedOutput(); err != nil {
		t.Fatalf("promtool %q, which `make out/tools/promtool` fetches: %v\n%s", args, err, output)
	}
}

// Prometheus is the URL of a real one.
type Prometheus string

// StartPrometheus runs one on loopback until the test ends.
func StartPrometheus(t *testing.T, config string) (p Prometheus) {
	t.Helper()
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	Must(t, err)
	defer log.Close()
	cmd := exec.Command(filepath.Join(findOutput(t), "tools/prometheus"),
		"--config.file="+config, "--storage.tsdb.path="+filepath.Join(dir, "data"), "--web.listen-address=127.0.0.1:0")
	cmd.Env, cmd.Stderr = []string{}, log
	startInBackground(t, cmd)

	listening := regexp.MustCompile(`"Listening on".* address=(\S+)`)
	Eventually(t, "Prometheus to listen", func() error {
		said, err := os.ReadFile(log.Name())
		if found := listening.FindSubmatch(said); found != nil {
			p = Prometheus("http://" + string(found[1]))
			return nil
		} else if err != nil {
			return err
		}
		return fmt.Errorf("it says:\n%s", said)
	})
	return p
}

// startInBackground runs cmd until the test ends, or this process does.
func startInBackground(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	Must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
}

// Await waits until a query has a result.
func (p Prometheus) Await(t *testing.T, query string) {
	t.Helper()
	Eventually(t, query, func() error {
		var answer struct{ Data struct{ Result []any } }
		if err := p.get("query?query="+url.QueryEscape(query), &answer); err != nil || len(answer.Data.Result) > 0 {
			return err
		}
		var targets struct {
			Data struct {
				ActiveTargets []struct{ ScrapeURL, Health, LastError string }
			}
		}
		if err := p.get("targets", &targets); err != nil {
			return err
		}
		return fmt.Errorf("it has no result, and the targets are %v", targets.Data.ActiveTargets)
	})
}

func (p Prometheus) get(path string, answer any) error {
	body, err := Fetch(&http.Transport{}, string(p)+"/api/v1/"+path, nil)
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(body), answer)
}
