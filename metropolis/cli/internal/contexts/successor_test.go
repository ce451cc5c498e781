package contexts

import (
	"crypto/x509"
	"errors"
	"os"
	"testing"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
)

func TestAContextIsOfOneClusterAtEachStepOfASuccession(t *testing.T) {
	check := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	key, err := identity.NewKey()
	check(err)
	newCluster := func(epoch uint64) (*Successor, *Context) {
		stored, storedErr := pki.NewCluster()
		authorities, openErr := pki.OpenCluster(stored)
		public, keyErr := x509.MarshalPKIXPublicKey(key.Public())
		check(storedErr, openErr, keyErr)
		certificate, issueErr := authorities.IssueUser(identity.Owner, public)
		next := &Successor{Node: client.Location{Address: "192.0.2.1"}, Epoch: epoch, Certificate: certificate, Authority: authorities.Root.Certificate.Raw}
		creds, err := next.Credentials(key)
		check(issueErr, err)
		return next, &Context{Name: "prod", Credentials: creds, Memory: Memory{Directory: client.Directory{Epoch: epoch}}}
	}
	store := Store{Dir: t.TempDir()}
	expect := func(when string, want *Context) {
		t.Helper()
		got, err := store.Load("prod")
		if check(err); !got.Credentials.Authority.Equal(want.Credentials.Authority) || got.Epoch != want.Epoch {
			t.Fatalf("%s, the context is of the wrong cluster, or of epoch %d", when, got.Epoch)
		}
	}
	_, fresh := newCluster(1)
	next, restored := newCluster(2)
	check(store.Save(fresh), store.Write("prod", "cached", nil), store.Expect("prod", next))
	expect("before the node has committed", fresh)

	e, err := restored.encode()
	check(err, store.Write("prod", certificateFile, []byte(e.Certificate)))
	expect("after a crash between the two certificates", restored)

	check(store.Succeed("prod", "cached"))
	expect("in the end", restored)
	if _, err := os.Stat(store.Path("prod", "cached")); err == nil {
		t.Error("a file about the old cluster is left")
	}

	restored.Epoch++
	check(store.Remember("prod", restored.Memory), store.Succeed("prod"))
	expect("after a second run", restored)
}
