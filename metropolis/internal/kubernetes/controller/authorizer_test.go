package controller

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/apis/apiserver/load"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	"k8s.io/apiserver/pkg/authentication/user"
	authz "k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/cel"
	webhookutil "k8s.io/apiserver/pkg/util/webhook"
	"k8s.io/apiserver/plugin/pkg/authorizer/webhook"
	"k8s.io/apiserver/plugin/pkg/authorizer/webhook/metrics"

	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/pkg/event"
	pb "metropolis.local/proto/metropolis/v1"
)

// apiserverSide builds the client of a's webhook from the files, as the apiserver does.
func apiserverSide(t *testing.T, a *authorizer) func(groups ...string) (authz.Decision, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "authorization.json")
	check(t, writeAuthorizationConfig(path, a.kubeconfig, "own"))
	data, err := os.ReadFile(path)
	check(t, err)
	config, err := load.LoadFromData(data)
	check(t, err)
	compiler := cel.NewDefaultCompiler()
	check(t, validation.ValidateAuthorizationConfiguration(compiler, nil, config, sets.New("Webhook", "Node", "RBAC"), sets.New("Webhook")).ToAggregate())

	hook := config.Authorizers[0].Webhook
	if hook.CacheAuthorizedRequests || hook.CacheUnauthorizedRequests || hook.FailurePolicy != "Deny" {
		t.Fatalf("the webhook is cached or fails open: %+v", hook)
	}
	connection, err := webhookutil.LoadKubeconfig(*hook.ConnectionInfo.KubeConfigFile, nil)
	check(t, err)
	client, err := webhook.New(connection, hook.SubjectAccessReviewVersion, 0, 0, wait.Backoff{Steps: 1},
		authz.DecisionDeny, hook.MatchConditions, "test", metrics.NoopAuthorizerMetrics{}, compiler)
	check(t, err)
	return func(groups ...string) (authz.Decision, error) {
		decision, _, err := client.Authorize(t.Context(), authz.AttributesRecord{
			User: &user.DefaultInfo{Name: "someone", Groups: groups}, Verb: "get", Resource: "pods", ResourceRequest: true,
		})
		return decision, err
	}
}

func testAuthorizer(t *testing.T) *authorizer {
	t.Helper()
	dir := t.TempDir()
	a, err := newAuthorizer(&roster{}, new(event.Value[access.Users]), &files{
		authorizerKubeconfig: filepath.Join(dir, "kubeconfig"), admissionConfig: filepath.Join(dir, "admission.json"),
	})
	check(t, err)
	return a
}

func startAuthorizer(t *testing.T, entries ...*pb.RosterEntry) *authorizer {
	t.Helper()
	a := testAuthorizer(t)
	a.roster.latest.Set(membersOf(entries...))
	start(t, a.serve)
	return a
}

func TestDecisions(t *testing.T) {
	a := startAuthorizer(t, entry("w", "w"), entry("c", "mc"), entry("leaving", "m"), entry("idle", ""))
	ask := apiserverSide(t, a)
	expect := func(groups string, want authz.Decision) {
		t.Helper()
		if got, err := ask(strings.Fields(groups)...); got != want || err != nil {
			t.Errorf("groups %q: got %v, %v; want %v", groups, got, err, want)
		}
	}
	for groups, want := range map[string]authz.Decision{
		"":                                 authz.DecisionNoOpinion,
		"metropolis:admins":                authz.DecisionNoOpinion,
		"system:nodes metropolis:worker:w": authz.DecisionNoOpinion,
		"metropolis:worker:c":              authz.DecisionDeny,
		"metropolis:worker:unknown":        authz.DecisionDeny,
		"metropolis:worker:":               authz.DecisionDeny,
		"metropolis:controller:c":          authz.DecisionNoOpinion,
		"metropolis:controller:leaving":    authz.DecisionNoOpinion,
		"metropolis:controller:w":          authz.DecisionDeny,
		"metropolis:controller:unknown":    authz.DecisionDeny,

		"metropolis:controller-agents metropolis:controller:c":    authz.DecisionAllow,
		"metropolis:controller-agents metropolis:controller:idle": authz.DecisionDeny,
		"metropolis:controller-agents metropolis:worker:w":        authz.DecisionNoOpinion,
		"metropolis:controller-agents":                            authz.DecisionNoOpinion,
	} {
		expect(groups, want)
	}

	a.roster.latest.Set(membersOf(entry("c", "w")))
	expect("metropolis:worker:c", authz.DecisionNoOpinion)
	expect("metropolis:worker:w", authz.DecisionDeny)
	expect("metropolis:controller-agents metropolis:controller:c", authz.DecisionDeny)
}

func TestOnlyItsOwnComponentsPassUnasked(t *testing.T) {
	ask := apiserverSide(t, startAuthorizer(t)) // With an empty roster, whoever is asked about is denied.
	for groups, want := range map[string]authz.Decision{
		"metropolis:controller:own system:authenticated":         authz.DecisionNoOpinion,
		"metropolis:controller:own2":                             authz.DecisionDeny,
		"metropolis:controller:own metropolis:controller:other":  authz.DecisionDeny,
		"metropolis:controller:own metropolis:controller-agents": authz.DecisionDeny,
		"metropolis:controller:own metropolis:user:gone:ann":     authz.DecisionDeny,
		"metropolis:worker:own":                                  authz.DecisionDeny,
	} {
		if got, err := ask(strings.Fields(groups)...); got != want || err != nil {
			t.Errorf("groups %q: got %v, %v; want %v", groups, got, err, want)
		}
	}
}

func TestCertificatesEndWithTheirUser(t *testing.T) {
	a := startAuthorizer(t, entry("c", "mc"))
	ask := apiserverSide(t, a)
	a.users.Set(access.Users{
		"k1": {Name: "ann", Role: pb.UserRole_USER_ROLE_ADMIN, KeyId: "k1"},
		"k2": {Name: "vic", Role: pb.UserRole_USER_ROLE_VIEWER, KeyId: "k2"},
	})
	for groups, want := range map[string]authz.Decision{
		"metropolis:admins metropolis:user:k1:ann":                           authz.DecisionNoOpinion,
		"metropolis:viewers metropolis:user:k2:vic":                          authz.DecisionNoOpinion,
		"metropolis:admins metropolis:controller:c metropolis:user:k1:ann":   authz.DecisionNoOpinion,
		"metropolis:admins metropolis:controller:c metropolis:user:gone:ann": authz.DecisionDeny,
		"metropolis:admins metropolis:user:gone:ann":                         authz.DecisionDeny,
		"metropolis:admins metropolis:user:k2:vic":                           authz.DecisionDeny, // invited again with another role
		"metropolis:viewers metropolis:user:k2:old":                          authz.DecisionDeny, // and with another name
		"metropolis:user::": authz.DecisionDeny,
	} {
		if got, err := ask(strings.Fields(groups)...); got != want || err != nil {
			t.Errorf("groups %q: got %v, %v; want %v", groups, got, err, want)
		}
	}
}

func TestAnotherServerOnThePortIsNotBelieved(t *testing.T) {
	other := startAuthorizer(t, entry("c", "mc"))
	a := testAuthorizer(t)
	a.address = other.address
	check(t, a.writeKubeconfig())
	ask := apiserverSide(t, a)

	got, err := ask("metropolis:controller-agents", "metropolis:controller:c")
	if got != authz.DecisionDeny || !strings.Contains(fmt.Sprint(err), "unknown authority") {
		t.Errorf("got %v, %v; want a denial for the server's certificate", got, err)
	}
	if got, err := ask("system:serviceaccounts"); got != authz.DecisionNoOpinion || err != nil {
		t.Errorf("a pod depends on the webhook: %v, %v", got, err)
	}
}

func TestOnlyTheAPIServerMayAsk(t *testing.T) {
	a := startAuthorizer(t)
	roots := x509.NewCertPool()
	roots.AddCert(a.certificate.Leaf)
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	if response, err := client.Post("https://"+a.address, "application/json", strings.NewReader("{}")); err == nil {
		_ = response.Body.Close()
		t.Errorf("a caller with no certificate got %s", response.Status)
	}
}
