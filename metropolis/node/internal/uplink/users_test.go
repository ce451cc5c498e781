package uplink

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestANodeThatKnowsNoUsersAdmitsNone(t *testing.T) {
	var u Uplink
	expect := func(need pb.Permission, want codes.Code) {
		t.Helper()
		if err := u.Authorize(t.Context(), identity.Caller{Kind: identity.User, ID: "key", Name: "ann"}, need); status.Code(err) != want {
			t.Errorf("%v: got %v, want %v", need, err, want)
		}
	}
	expect(pb.Permission_PERMISSION_READ, codes.Unavailable)
	expect(pb.Permission_PERMISSION_OPERATE, codes.Unavailable)
	u.Users.Set(access.Users{"other": {Name: "ann", Role: pb.UserRole_USER_ROLE_ADMIN}})
	expect(pb.Permission_PERMISSION_READ, codes.PermissionDenied)
}
