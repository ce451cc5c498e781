// Package outside runs programs of other projects that are too large to fetch for every change: `make test-outside`.
package outside

import (
	"testing"

	"metropolis.local/metropolis/test/internal/runner"
)

func TestMain(m *testing.M) { runner.Main(m, runner.Ordinary, nil) }
