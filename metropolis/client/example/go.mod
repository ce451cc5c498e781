module example

go 1.26.0

require (
	metropolis.local/metropolis/client v0.0.0
	metropolis.local/proto v0.0.0
)

require (
	golang.org/x/net v0.57.0 // indirect
	golang.org/x/sys v0.47.0 // indirect
	golang.org/x/text v0.40.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260706201446-f0a921348800 // indirect
	google.golang.org/grpc v1.84.0 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace metropolis.local/metropolis/client => ../

replace metropolis.local/proto => ../../../proto
