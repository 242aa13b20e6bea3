target_sources(tilewright PRIVATE
  arguments.cpp
  backend.cpp
  call.cpp
  errors.cpp
  staging.cpp
  views.cpp
)
